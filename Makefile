# Each target does its own set-up, in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
# Python compiles only what is imported, which is minutes quicker than pip compiling all of torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint test-oldest install-oldest

demo: $(VENV)/installed
	$(BIN)/python scripts/generate.py --batch $(ARGS)

test: $(VENV)/installed
	$(PYTEST) -m "not slow" $(ARGS)

# More architectures and GPUs, pretrained models, torch.compile, the scripts and the docs' examples.
test-slow: $(VENV)/installed
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The lower bounds of pyproject.toml. torch 2.11 brings Triton 3.6.
OLDEST := VENV=.venv-oldest PINS="torch==2.11.* transformers==5.17.*"
test-oldest:
	$(MAKE) test $(OLDEST)

install-oldest:
	$(MAKE) .venv-oldest/installed $(OLDEST)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]" $(foreach pin,$(PINS),"$(pin)")
	touch $@
