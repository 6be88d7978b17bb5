PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
# torch has room for one third-party device in a process, so these tests run apart. XLA's optimiser only slows them.
JAX_PYTEST := PYTHONPATH=$(CURDIR)/.venv/jax JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest examples/omni-platform-jax/tests
TEST_NEEDS := .venv/installed .venv/torch-npu .venv/trl .venv/torchao .venv/bitsandbytes .venv/compressed-tensors \
	.venv/clients .venv/triton
# The interpreter of the Triton that comes with torch 2.11 fails with NumPy 2.4.
TRITON := triton==3.9.0
MODEL := google/ddpm-cifar10-32
BENCHMARKS := images pipelines noise chat text_engine hybrids adapters speculation host_overhead embeddings applications tasks quantization bit_exact serving neighbours soak scaling ranks parity_cost parity_sign_off parity_rounding parity_study loading
# The hardware report needs the torch that can use the device, so a PYTHON that you name comes before .venv.
ifeq ($(origin PYTHON),file)
REPORT_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
else
REPORT_PYTHON := $(PYTHON)
endif

.PHONY: demo test test-all test-arm test-install test-jax test-oldest test-torch supported-models lint benchmark benchmark-peers \
	hardware-report hardware-wheels

demo: .venv/installed
	mkdir -p out
	$(BIN)/omni generate $(MODEL) --seed 0 --sampler ddim --steps 25 -o out/demo.png
	$(BIN)/omni parity run $(MODEL) --reference cpu/float32 --candidate cpu/bfloat16 --seed 0 --sampler ddim --steps 25 \
		-o out/parity.png --html out/parity.html

test: $(TEST_NEEDS)
	$(PYTEST) -m 'not slow'

test-all: $(TEST_NEEDS) .venv/jax
	$(PYTEST)
	$(JAX_PYTEST)

test-jax: .venv/installed .venv/jax
	$(JAX_PYTEST) -m 'not slow'

test-arm: .venv/installed
	tests/arm/run.sh .venv/arm $(CASES)

test-install:
	$(PYTHON) tests/install/run.py

test-oldest:
	$(PYTHON) tests/install/run.py --oldest

# The tests with another torch, in an environment of its own. On Linux that is PyPI's CUDA build, of several GB.
test-torch:
	$(if $(TORCH),,$(error name a version, as in: make test-torch TORCH=2.11))
	$(PYTHON) -m venv .venv-torch$(TORCH)
	.venv-torch$(TORCH)/bin/pip install --quiet 'torch==$(TORCH).*' --editable '.[dev,vision]' \
		--editable examples/omni-platform-sim
	.venv-torch$(TORCH)/bin/pip install --quiet --no-deps --upgrade --target .venv-torch$(TORCH)/triton $(TRITON)
	.venv-torch$(TORCH)/bin/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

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

# llama.cpp must be on the PATH. conda-forge has it.
benchmark-peers: .venv/installed .venv/openvino
	PYTHONPATH=$(CURDIR)/.venv/openvino $(BIN)/python benchmarks/peers.py

hardware-report:
	$(if $(PLATFORM),,$(error name a device, as in: make hardware-report PLATFORM=cuda))
	$(REPORT_PYTHON) benchmarks/hardware.py $(PLATFORM) $(FLAGS)

# What a common CUDA image lacks, for a machine that has no network.
hardware-wheels:
	rm -rf out/wheels
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir out/wheels .
	$(PYTHON) -m pip download --quiet --no-deps --dest out/wheels --only-binary :all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
		--requirement benchmarks/hardware_report/wheels.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' --editable examples/omni-platform-sim
	touch $@

# Never imported: the tests read its source, to check the names that the NPU platform calls.
.venv/torch-npu: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ --only-binary :all: --platform manylinux_2_28_x86_64 \
		--python-version 3.11 torch-npu==2.13.0

# Never imported either: it has the chat templates of many published models.
.venv/trl: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ trl==1.21.0

# Other people's clients, in an environment of their own, as an application would have them.
.venv/clients: tests/clients/requirements.txt | .venv/installed
	$(PYTHON) -m venv --clear $@
	$@/bin/pip install --quiet --requirement $< || (rm -rf $@ && false)
	touch $@

# These are kept off the path of the other tests, because the model libraries import them if they find them.
.venv/torchao: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ torchao==0.18.0

.venv/bitsandbytes: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ bitsandbytes==0.51.0

.venv/compressed-tensors: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ compressed-tensors==0.21.0 loguru

# A CUDA build of torch brings its own. With no GPU, the tests interpret the kernels, and compile them without running.
.venv/triton: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ $(TRITON)

# Without its dependencies, it has no telemetry.
.venv/openvino: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ 'openvino==2026.*'

.venv/jax: $(wildcard examples/omni-platform-jax/omni_jax/*.py) examples/omni-platform-jax/pyproject.toml | .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ 'jax==0.10.*' 'jaxlib==0.10.*' ml_dtypes opt_einsum \
		torchax==0.0.14.dev20261204 ./examples/omni-platform-jax
