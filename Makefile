PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: run check test test-models test-upstream upstream lint bench docs test-cuda-build

run: $(VENV)/.base
	$(BIN)/attn-registry list
	$(BIN)/attn-registry explain --platform h100 --form decode --num-kv-heads 8 --kv-dtype fp8_e4m3
	$(BIN)/python examples/tour.py

# For use while editing. It leaves out what downloads, builds, compiles or starts other processes.
check: lint
	$(PYTEST) -m "not slow" $(ARGS)

test: lint upstream
	$(PYTEST) $(ARGS)

# A tiny model of every Transformers type, against eager attention. `make test` runs a fixed sample.
test-models: $(VENV)/.dev
	$(BIN)/python tests/runners/sweep.py $(ARGS)

# The vendor adapters alone, against upstream's own host code.
test-upstream: upstream
	$(PYTEST) tests/upstream $(ARGS)

upstream: $(VENV)/.dev
	$(BIN)/python tests/upstream/fetch.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/forms.py
	$(BIN)/python benchmarks/models.py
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

.venv-cuda/.dev: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --no-compile torch==2.14.1 pytest hypothesis --editable .
	touch $@
