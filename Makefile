PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
LOWEST ?= build/lowest
AT_LOWEST := $(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct
# Old releases call what today's releases of their own dependencies deprecate.
TEST_LOWEST := $(LOWEST)/bin/python -m pytest -m "not slow" -W ignore::DeprecationWarning

.PHONY: install demo test test-slow test-lowest lint docs tutorials check-install check-release

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(INSTALL_OPTIONS) --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python -m pyro_gpprior

test: install
	$(PYTEST) -m "not slow"

# Notebooks, the demo, new processes and long fits.
test-slow: install
	$(PYTEST) -m slow

# The quick tests at each lower bound in pyproject.toml, and again with JAX, which needs a newer
# NumPy, SciPy and so Matplotlib. A PyTorch that $(LOWEST) already has, such as a CPU build, is kept.
test-lowest:
	test -d $(LOWEST) || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --constraint constraints.txt uv hypothesis polars pytest
	$(LOWEST)/bin/python -m pip uninstall --quiet --yes jax jaxlib numpyro numpy scipy matplotlib
	$(AT_LOWEST) --editable ".[sklearn]"
	$(TEST_LOWEST)
	$(AT_LOWEST) --editable ".[numpyro,sklearn]"
	$(TEST_LOWEST)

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

# The same as users do it, in a new environment of $(PYTHON), without the extras and with them.
check-release:
	PYTHON=$(PYTHON) .ci/check-release
