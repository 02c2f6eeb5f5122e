PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow conformance lint validate benchmarks docs figures test-windows test-arm test-lowest

demo: $(VENV)/.installed  ## The straight line and the Ising model, with figures in figures/
	$(BIN)/python -m ppl.models.linear_fit
	$(BIN)/python -m ppl.models.ising

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto

test-slow: $(VENV)/.test  ## Long statistical runs
	$(BIN)/pytest -q -n auto -m slow

test-windows:  ## A sample of the tests under Wine, on a wheel built without symbolic links
	PYTHON=$(PYTHON) tests/platforms/windows.sh

test-arm:  ## A smaller sample under QEMU
	PYTHON=$(PYTHON) tests/platforms/arm.sh

test-lowest:  ## With the lowest version of each dependency that pyproject.toml allows
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet uv
	.venv-lowest/bin/uv pip compile --quiet --python .venv-lowest --resolution lowest-direct --no-deps pyproject.toml -o .venv-lowest/pins.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/pins.txt --editable '.[test]'
	.venv-lowest/bin/pytest -q -n auto

conformance: $(VENV)/.test  ## check_sampler on every built-in sampler
	$(BIN)/pytest -q -n auto -m conformance tests/testing

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs  ## The manual as a site, in build/site; any warning is an error
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

figures: $(VENV)/.installed  ## The manual's pictures
	$(BIN)/python docs/figures/draw.py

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

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
