PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

# `make benchmark-NAME` renews one plan, benchmarks/NAME.yml, or one script: a module there that runs as a program.
PLANS := $(basename $(notdir $(wildcard benchmarks/*.yml)))
SCRIPTS := $(basename $(notdir $(shell grep -l '^if __name__' benchmarks/*.py)))
SCRIPTS += $(patsubst benchmarks/%/__main__.py,%,$(wildcard benchmarks/*/__main__.py))

.PHONY: scoreboard train test lint format benchmarks $(addprefix benchmark-,$(PLANS) $(SCRIPTS))

train: $(VENV)/.installed
	$(BIN)/sb3-ampo train --env CartPole-v1 $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

scoreboard: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.scripts.scoreboard $(ARGS)

benchmarks: $(addprefix benchmark-,$(PLANS) $(SCRIPTS))

$(addprefix benchmark-,$(PLANS)): benchmark-%: $(VENV)/.installed-dev
	$(BIN)/sb3-ampo compare benchmarks/$*.yml --out benchmarks/results/$* $(ARGS)

$(addprefix benchmark-,$(SCRIPTS)): benchmark-%: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.$*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ $(VENV)/.installed
