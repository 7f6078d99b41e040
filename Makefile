PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: run finetune test quick lint servers

run: .venv/installed
	$(BIN)/gpusched run examples/spirals/job.toml --sandbox

finetune: .venv/installed .venv-finetune/installed
	$(BIN)/python -m benchmarks.frameworks .venv-finetune/bin/python

test: .venv/installed-dev .venv-vastai/installed servers
	GPUSCHED_TEST_VASTAI=$(CURDIR)/.venv-vastai/bin/vastai $(BIN)/pytest -q -n 3 --dist loadgroup

quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 -rfE --quick

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

servers:
	sh tests/install-servers.sh

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpusched needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	$(BIN)/python -m compileall -q gpusched workers
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/installed

# Vast's own client checks the sandbox from outside. Its pins conflict with ours.
.venv-vastai/installed:
	$(PYTHON) -m venv .venv-vastai
	.venv-vastai/bin/python -m pip install --quiet --disable-pip-version-check vastai==1.9.1
	touch $@

.venv-finetune/installed: examples/finetune/requirements.txt
	$(PYTHON) -m venv .venv-finetune
	.venv-finetune/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@
