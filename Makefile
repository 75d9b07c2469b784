PYTHON ?= python3
# The CUDA stack if the machine has a GPU, otherwise the CPU one.
STACK ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),cuda,cpu)
EXTRAS_cpu := all,ray
EXTRAS_cuda := all,ray,vllm

BIN := .venv/bin
# uv does not read pip's settings, so a folder of local wheels is passed on to it.
UV_PIP = $(BIN)/uv pip install --quiet --compile-bytecode $(addprefix --find-links ,$(PIP_FIND_LINKS))
PYTEST = $(BIN)/pytest $(ARGS)
SIMULATED = SIMULATED_GPUS=4 OMP_NUM_THREADS=1 tests/simulated_cuda/run
ON_TWO_CORES = --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# The protos of commit 98a8be9, compiled, so that a checkout without history is checked too.
RELEASED_PROTOS := tests/released/protos.binpb
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-deploy test-slow test-vllm test-gpu test-simulated test-oldest
.PHONY: chaos bench lint generate constraints

install: .venv/installed-$(STACK)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints/cpu.txt uv

.venv/installed-%: pyproject.toml constraints/%.txt | $(BIN)/uv
	$(UV_PIP) --python .venv --constraint constraints/$*.txt --editable '.[$(EXTRAS_$*)]' --group dev
	@rm -f .venv/installed-*; touch $@

.venv-vllm/installed: pyproject.toml constraints/cuda.txt $(wildcard tests/vllm_cpu/plugin/*/*.py) | $(BIN)/uv
	$(PYTHON) -m venv --without-pip .venv-vllm
	$(UV_PIP) --python .venv-vllm --constraint constraints/cuda.txt --editable '.[all,vllm]' \
		--group vllm-test --reinstall-package quartet-test-platform tests/vllm_cpu/plugin
	@touch $@

# The oldest torch that Quartet accepts, with the CUDA libraries that it asks for.
.venv-oldest/installed: pyproject.toml constraints/cpu.txt | $(BIN)/uv
	$(PYTHON) -m venv --without-pip .venv-oldest
	grep -vE '^(torch|triton|cuda-.*|nvidia-[cn].*)==' constraints/cpu.txt | \
		$(UV_PIP) --python .venv-oldest --constraint - --editable '.[all]' --group test pytest-xdist torch==2.11.0
	@touch $@

.venv-trl/installed: benchmarks/peers/requirements.txt constraints/$(STACK).txt | $(BIN)/uv
	$(PYTHON) -m venv --without-pip .venv-trl
	grep -E '^(torch|transformers|vllm)==' constraints/$(STACK).txt | \
		$(UV_PIP) --python .venv-trl --requirement - --requirement benchmarks/peers/requirements.txt
	@touch $@

# Only its functions are called, so it needs none of its dependencies.
.venv-openrlhf/installed: | $(BIN)/uv
	$(UV_PIP) --python .venv --no-deps --target .venv-openrlhf openrlhf==0.11.0
	@touch $@

# Only its files are read.
.venv-verl/installed: | $(BIN)/uv
	$(UV_PIP) --python .venv --no-deps --target .venv-verl verl==0.10.0
	@touch $@

# The server has its own environment, since it would hold pyarrow back.
.venv-mlflow/installed: constraints/cpu.txt | $(BIN)/uv
	$(PYTHON) -m venv --without-pip .venv-mlflow
	sed -n 's/^mlflow-skinny==/mlflow==/p' constraints/cpu.txt | $(UV_PIP) --python .venv-mlflow --requirement -
	@touch $@

bench: install .venv-trl/installed
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.offline)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.coordinator)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.overlap)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.episodes)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.tracing)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.recovery)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.first_step)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.memory)

demo: install
	$(BIN)/quartet train examples/sentiment/sentiment.toml $(ARGS)

test: install
	$(PYTEST) $(ON_TWO_CORES) -m 'not slow and not vllm and not deploy and not chaos'

test-deploy: install
	$(PYTEST) -m deploy

test-slow: install .venv-trl/installed .venv-openrlhf/installed .venv-verl/installed .venv-mlflow/installed
	$(PYTEST) -m 'slow and not vllm'
	$(SIMULATED) $(PYTEST) $(ON_TWO_CORES) -m '(gpu or simulated) and not vllm'

# As root, in a mount namespace of its own for the disks that it fills.
chaos: install
	unshare --mount $(PYTEST) -m chaos --capture=no --timeout=3600

test-gpu: install
	$(PYTEST) -m gpu

test-simulated: install
	$(SIMULATED) $(PYTEST) $(ON_TWO_CORES) -m 'gpu or simulated' \
		'tests/gpu/test_demo.py::test_the_demo_learns[one-gpu-in-turns]' \
		'tests/e2e/test_own_loop.py::test_the_reward_rises_on_each_engine_and_device[torch-0]' \
		@tests/simulated_cuda/quick.txt tests/gpu/test_methods.py

test-oldest: .venv-oldest/installed
	$(SIMULATED) .venv-oldest/bin/pytest $(ARGS) $(ON_TWO_CORES) @tests/simulated_cuda/quick.txt

ifeq ($(shell uname -m)$(shell grep -qs avx2 /proc/cpuinfo && echo -avx2),x86_64-avx2)
test-vllm: .venv-vllm/installed
	tests/vllm_cpu/run pytest -m 'vllm and not gpu and not slow' $(ARGS)
else
test-vllm:
	@echo "Skipped: the CPU kernels for vLLM are built only for x86-64 with AVX2."
endif

lint: install
	ruff check
	ruff format --check
	mypy
	lint-imports
	buf lint
	buf breaking --against $(RELEASED_PROTOS)

generate: install
	scripts/generate_protos.sh lib
	python -m quartet_coordinator.config.reference > docs/config.md

# The newest versions that resolve together.
COMPILE = $(BIN)/uv pip compile pyproject.toml --quiet --upgrade --no-header --no-annotate \
	--no-emit-package setuptools --python-version 3.11 --extra all --extra ray --group dev
constraints: | $(BIN)/uv
	echo 'torch==2.13.0' | $(COMPILE) --constraint - --output-file constraints/cpu.txt
	$(COMPILE) --extra vllm --group vllm-test --output-file constraints/cuda.txt
