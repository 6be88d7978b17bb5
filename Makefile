PYTHON ?= python3
BIN := .venv/bin
MODEL := google/ddpm-cifar10-32

.PHONY: demo test lint benchmark

demo: .venv/installed
	mkdir -p out
	$(BIN)/omni generate $(MODEL) --seed 0 --steps 50 -o out/demo.png
	$(BIN)/omni parity run $(MODEL) --reference cpu/float32 --candidate cpu/bfloat16 --seed 0 --steps 50 -o out/parity.png

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(BIN)/python benchmarks/images.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
