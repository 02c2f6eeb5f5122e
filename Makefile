PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow conformance lint validate benchmarks

demo: $(VENV)/.installed  ## The straight line and the Ising model, with figures in figures/
	$(BIN)/python -m ppl.models.linear_fit
	$(BIN)/python -m ppl.models.ising

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto

test-slow: $(VENV)/.test  ## Long statistical runs
	$(BIN)/pytest -q -n auto -m slow

conformance: $(VENV)/.test  ## check_sampler on every built-in sampler
	$(BIN)/pytest -q -n auto -m conformance tests/testing

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

validate: $(VENV)/.installed  ## Against reference posteriors: make validate POSTERIORDB=folder
	$(BIN)/python benchmarks/validate.py $(POSTERIORDB)

benchmarks: .venv-peers/.installed  ## Beside the peers, with PYTHON of 3.12 or later: make benchmarks DATA=folder
	.venv-peers/bin/python benchmarks/all.py $(DATA)

.venv-peers/.installed: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --editable . --requirement benchmarks/peers.txt
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
