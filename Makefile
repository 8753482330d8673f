PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test lint docs tutorials check-install

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python -m pyro_gpprior

test: install
	$(BIN)/python -m pytest --numprocesses 2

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

# Installs the last commit from its git URL, by way of a wheel, and runs that copy's demo elsewhere.
check-install: install
	PYTHON=$(abspath $(BIN))/python .ci/check-install
