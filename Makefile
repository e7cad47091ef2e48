PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed
ENGINES := .venv-engines
PYTEST_ENGINES := $(ENGINES)/bin/python -m pytest tests/engines
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"

.PHONY: demo test test-all test-quick test-engines lint benchmark

demo: $(READY)
	$(BIN)/verl-brorl demo

test: lint
	$(BIN)/pytest -m "not slow"

test-all: lint $(ENGINES)/installed
	$(BIN)/pytest
	$(PYTEST_ENGINES)

test-engines: $(ENGINES)/installed
	$(PYTEST_ENGINES) -m "not slow"

test-quick: $(READY)
	$(BIN)/pytest -m "not slow and not e2e and not costly"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(ENGINES)/installed
	$(BIN)/python benchmarks/large_n.py

$(READY): pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,gym]"
	touch $@

# vLLM, SGLang and Megatron get an environment of their own, which sees the packages of the first.
$(ENGINES)/installed: $(READY) tests/engines/requirements.txt
	$(BIN)/python -m venv --clear $(ENGINES)
	$(ENGINES)/bin/pip install --quiet --no-deps --requirement tests/engines/requirements.txt
	# PyPI's torchvision describes its C++ operators here, which fails beside a CPU build of torch. We use none of them.
	: >"$$($(ENGINES)/bin/python $(SITE))/torchvision/_meta_registrations.py"
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" >"$$($(ENGINES)/bin/python $(SITE))/project.pth"
	touch $@
