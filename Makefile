# Each target sets up .venv first.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python tools/install.py --pinned
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
READY := .venv/.base $(if $(HAS_GPU),cuda)

.PHONY: reports atlas lab test sanitize lint peers cuda

reports: $(READY)
	$(BIN)/gpukit run $(ARGS)

atlas: $(READY)
	$(BIN)/gpukit run shape_atlas $(ARGS)

lab: $(READY)
	$(BIN)/gpukit lab $(ARGS)

test: $(READY) .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m 'not slow' $(ARGS)
	$(if $(HAS_GPU),$(if $(ARGS),,$(BIN)/pytest -q -m alone))

# Needs a GPU.
sanitize: $(READY) .venv/.dev
	set -e; for tool in memcheck racecheck initcheck; do tests/sanitize $$tool $(BIN)/python; done

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# PyTorch and Liger: several gigabytes, so only on request.
peers: .venv/.base
	$(INSTALL) peers

.venv/.base: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("gpukit needs Python 3.11 or newer: try make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL)
	@touch $@

.venv/.dev: .venv/.base
	$(INSTALL) dev nvrtc
	@touch $@

# Without nvcc this goes on, so that the record can still be read. Measuring then stops, and says why.
cuda: .venv/.base
	@if [ .venv/.cuda -nt .venv/.base ]; then :; \
	elif command -v nvcc >/dev/null; then \
		echo "Installing the cuda extra. Building PyCUDA takes a few minutes."; \
		$(INSTALL) cuda && touch .venv/.cuda; \
	else \
		echo "There is a GPU but no CUDA toolkit, which PyCUDA is built against."; \
		echo "To measure: install the one for your driver (developer.nvidia.com/cuda-downloads), put nvcc on PATH and run make again."; \
		echo "To read the published record meanwhile: make reports ARGS='--source recorded'"; \
	fi
