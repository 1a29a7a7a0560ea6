PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Pins such as torch==2.11.0, to test with those in place of the newest.
TORCH ?=
export UV_COMPILE_BYTECODE ?= 1

.PHONY: demo test lint format install

demo: install
	$(BIN)/steadytrain train recipe=asr_ctc

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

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
