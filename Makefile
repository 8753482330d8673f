PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: install demo test test-slow lint docs tutorials check-install

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python -m pyro_gpprior

test: install
	$(PYTEST) -m "not slow"

# Notebooks, the demo, new processes and long fits.
test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes build/manual/docs/index.html. The notebooks are shown as stored, not run.
docs: install
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir docs \
		--doctree-dir build/doctrees . build/manual

# Runs the notebooks at full length and stores their outputs.
tutorials: install
	$(BIN)/python tutorials/refresh.py tutorials/*.ipynb

# Installs the last commit from its git URL, by way of a wheel, and tests that copy's demo.
check-install: install
	PYTHON=$(abspath $(BIN))/python .ci/check-install
