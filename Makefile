PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
MODEL := google/ddpm-cifar10-32
BENCHMARKS := images pipelines noise chat embeddings serving neighbours soak scaling parity_cost parity_study

.PHONY: demo test test-all test-install test-oldest supported-models lint benchmark

demo: .venv/installed
	mkdir -p out
	$(BIN)/omni generate $(MODEL) --seed 0 --sampler ddim --steps 25 -o out/demo.png
	$(BIN)/omni parity run $(MODEL) --reference cpu/float32 --candidate cpu/bfloat16 --seed 0 --sampler ddim --steps 25 \
		-o out/parity.png --html out/parity.html

test: .venv/installed .venv/torch-npu
	$(PYTEST) -m 'not slow'

test-all: .venv/installed .venv/torch-npu
	$(PYTEST)

test-install:
	$(PYTHON) tests/install/run.py

test-oldest:
	$(PYTHON) tests/install/run.py --oldest

supported-models: .venv/installed
	PYTHONPATH=tests $(BIN)/python -m sweeps.text_table
	PYTHONPATH=tests $(BIN)/python -m sweeps.pipeline_table

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	status=0; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' --editable examples/omni-platform-sim
	touch $@

# Never imported: the tests read its source, to check the names that the NPU platform calls.
.venv/torch-npu: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ --only-binary :all: --platform manylinux_2_28_x86_64 \
		--python-version 3.11 torch-npu==2.13.0
