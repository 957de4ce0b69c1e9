PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
ENGINES_INSTALL := .venv-engines/bin/python -m pip install --quiet --no-compile

PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# cpu_simd lies beside the environment, because the tests and the manual's examples expect the built-in backends alone.
CPU_SIMD := $(VENV)/cpu_simd
CPU_SIMD_FILES := $(wildcard $(addprefix plugins/cpu_simd/,*.toml setup.py csrc/* src/*/*.py))
CPP_FILES := $(wildcard plugins/cpu_simd/csrc/* plugins/cpu_simd/tests/*.cpp)
WITH_CPU_SIMD := PYTHONPATH=$(abspath $(CPU_SIMD))

.PHONY: .venv-engines run cpu-simd check test test-cpu-simd test-engines test-models test-sweeps test-triton test-upstream upstream lint bench gpu-report docs test-cuda-build

run: cpu-simd
	$(WITH_CPU_SIMD) $(BIN)/attn-registry list
	$(BIN)/attn-registry explain --platform h100 --form decode --num-kv-heads 8 --kv-dtype fp8_e4m3
	$(WITH_CPU_SIMD) $(BIN)/python examples/tour.py

cpu-simd: $(VENV)/.base
	@if ! command -v $(firstword $(CXX)) > /dev/null; then \
		echo "Going on without cpu_simd, the fastest CPU backend: it needs a C++ compiler, and $(CXX) is missing."; \
	elif ! $(MAKE) --no-print-directory --silent $(CPU_SIMD)/.built; then \
		echo "Going on without cpu_simd, the fastest CPU backend: it did not build. It needs GCC 12 or Clang 14."; \
	fi

# For use while editing. It leaves out what downloads, builds, compiles or starts other processes.
check: lint
	$(PYTEST) -m "not slow" $(ARGS)

test: lint upstream
	$(PYTEST) -m "not sweep" $(ARGS)

# What `make test` takes only a sample of.
test-sweeps: upstream
	$(PYTEST) -m sweep $(ARGS)

# The deep kit on each instruction set, and more builds: Clang, ThreadSanitizer, and Arm under qemu.
test-cpu-simd: $(VENV)/.dev $(CPU_SIMD)/.built
	$(WITH_CPU_SIMD) $(BIN)/python -m pytest plugins/cpu_simd/tests -rs --deep $(ARGS)

# The real vLLM and SGLang, on the CPU. They have an environment of their own (7 GB).
test-engines: .venv-engines
	.venv-engines/bin/python -m pytest tests/engines $(ARGS)

# A tiny model of every Transformers type, against eager attention. `make test` runs a fixed sample.
test-models: $(VENV)/.dev
	$(BIN)/python tests/runners/sweep.py $(ARGS)

# Triton's kernels in the interpreter, and every tile compiled for every card. `make test` compiles a sample.
test-triton: upstream
	$(PYTEST) tests/triton_backend $(ARGS)

# The vendor adapters against upstream's own host code, as every card. `make test` runs a sample.
test-upstream: upstream
	$(PYTEST) tests/upstream $(ARGS)

upstream: $(VENV)/.dev
	$(BIN)/python tests/upstream/fetch.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

# With whatever PYTHON has: it needs no network, and builds and installs nothing.
gpu-report:
	$(PYTHON) scripts/from_checkout.py report $(ARGS)

bench: $(VENV)/.dev $(CPU_SIMD)/.built
	$(INSTALL) onnx onnxruntime
	$(BIN)/python benchmarks/gpu.py
	$(WITH_CPU_SIMD) $(BIN)/python benchmarks/forms.py
	$(WITH_CPU_SIMD) $(BIN)/python benchmarks/shapes.py
	$(WITH_CPU_SIMD) $(BIN)/python benchmarks/patterns.py
	$(WITH_CPU_SIMD) $(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/parallel.py

# The support table covers the packages under plugins/, which stay out of the environment itself.
docs: $(VENV)/.dev
	$(INSTALL) --no-deps --upgrade --target $(VENV)/plugins plugins/*/
	PYTHONPATH=$(VENV)/plugins $(BIN)/python docs/support_table.py > docs/support.md
	$(BIN)/python docs/api_reference.py > docs/api.md
	$(BIN)/python docs/chart.py

# Needs no GPU, but installs a CUDA build of torch (5 GB), so it has its own environment.
test-cuda-build: .venv-cuda/.dev
	.venv-cuda/bin/python -m pytest tests/gates tests/torch_sdpa tests/running $(ARGS)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable '.[dev]'
	touch $@

$(CPU_SIMD)/.built: $(CPU_SIMD_FILES) | $(VENV)/.base
	@echo "Compiling cpu_simd, which takes about half a minute."
	rm -rf $(CPU_SIMD)
	$(INSTALL) --no-deps --target $(CPU_SIMD) plugins/cpu_simd/
	touch $@

.venv-cuda/.dev: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --no-compile torch==2.14.1 pytest hypothesis --editable .
	touch $@

.venv-engines: .venv-engines/.plugins .venv-engines/backends/.built

.venv-engines/.engines: tests/engines/requirements.txt
	$(PYTHON) -m venv .venv-engines
	$(ENGINES_INSTALL) --requirement $< --editable .
	$(ENGINES_INSTALL) --no-deps vllm==0.35.0 sglang==1.0.1
	touch $@

.venv-engines/.plugins: .venv-engines/.engines pyproject.toml plugins/vllm/pyproject.toml plugins/sglang/pyproject.toml
	$(ENGINES_INSTALL) --no-deps --editable . --editable plugins/vllm --editable plugins/sglang
	touch $@

# Outside backends, which the tests put on the path of the engines alone.
.venv-engines/backends/.built: $(CPU_SIMD_FILES) plugins/tutorial/attn_tutorial.py | .venv-engines/.engines
	rm -rf $(@D)
	$(ENGINES_INSTALL) --no-deps --target $(@D) plugins/cpu_simd/ plugins/tutorial/
	touch $@
