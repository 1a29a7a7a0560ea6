PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Pins such as torch==2.11.0, to test with those in place of the newest.
TORCH ?=
# For gpu-check: cpu runs small sizes.
DEVICE ?= cuda
export UV_COMPILE_BYTECODE ?= 1

.PHONY: demo test test-lowest gpu-check lint format install

demo: install
	$(BIN)/steadytrain train recipe=asr_ctc

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Each direct dependency at its floor in pyproject.toml, on the oldest Python.
test-lowest:
	uv venv --clear --python 3.11 .venv-lowest
	uv pip install --python .venv-lowest/bin/python --resolution lowest-direct --editable '.[dev]'
	.venv-lowest/bin/pytest --numprocesses 2 --dist worksteal

# It installs nothing, so that it needs no network. Without .venv, it uses PYTHON's packages.
gpu-check:
	PYTHONPATH=$(CURDIR)/framework:$(CURDIR)/recipes:$$PYTHONPATH \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check/run.py --device $(DEVICE)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
ifneq ($(shell command -v uv),)
	test -x $(BIN)/python || uv venv --python '>=3.11' .venv
	uv pip install --python $(BIN)/python --editable '.[dev]' $(TORCH)
else
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]' $(TORCH)
endif
	touch $@
