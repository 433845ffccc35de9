PYTHON ?= python3
BIN := .venv/bin
REQUIRED_PYTHON := $(shell cat .python-version)
# Interpreter arguments that exit 0 if the version is at least REQUIRED_PYTHON. Valid in Python 2 as well.
VERSION_CHECK := -c 'import sys; sys.exit(list(sys.version_info[:2]) < list(map(int, "$(REQUIRED_PYTHON)".split("."))))'

.PHONY: install test lint sweep

install: .venv/installed

# `venv` keeps an existing environment's interpreter, so one from an older Python needs --clear.
.venv/installed: requirements-dev.txt pyproject.toml .python-version
	@if $(BIN)/python $(VERSION_CHECK) 2>/dev/null; then \
		$(BIN)/python -m pip --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip; \
	elif $(PYTHON) $(VERSION_CHECK); then \
		$(PYTHON) -m venv --clear .venv; \
	else \
		echo "igl needs Python $(REQUIRED_PYTHON) or later, and '$(PYTHON) --version' gives: $$($(PYTHON) --version 2>&1)" >&2; \
		echo "Install it, then run: make $(MAKECMDGOALS) PYTHON=python$(REQUIRED_PYTHON)" >&2; \
		exit 1; \
	fi
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

sweep: install
	$(BIN)/igl sweep model=distilgpt2 data=pydoc data.ctx=256 data.n_eval_chunks=10 data.n_fit=10000 out=outputs/first
	$(BIN)/igl report outputs/first
