PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

# `make benchmark-NAME` renews benchmarks/plans/NAME.yml, or runs one of these scripts.
PLANS := $(basename $(notdir $(wildcard benchmarks/plans/*.yml)))
SCRIPTS := ablation baselines data niches replay_ratio speed speed_mujoco theory

.PHONY: scoreboard train test lint format docs benchmarks $(addprefix benchmark-,$(PLANS) $(SCRIPTS))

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

docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

scoreboard: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.scripts.scoreboard $(ARGS)

benchmarks: $(addprefix benchmark-,$(PLANS) $(SCRIPTS)) scoreboard

$(addprefix benchmark-,$(PLANS)): benchmark-%: $(VENV)/.installed-dev
	$(BIN)/sb3-ampo compare benchmarks/plans/$*.yml --out benchmarks/results/$* $(ARGS)

$(addprefix benchmark-,$(SCRIPTS)): benchmark-%: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.scripts.$* $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# On Linux, PyPI's torch brings gigabytes of CUDA. Take a build that pip has on disk, or else the one in TORCH_INDEX.
$(VENV)/.installed-torch: constraints.txt | $(BIN)/python
ifeq ($(shell uname -s),Linux)
	$(INSTALL) --no-deps --no-index torch 2>/dev/null || $(INSTALL) --no-deps --index-url $(TORCH_INDEX) torch
endif
	touch $@

$(VENV)/.installed: setup.cfg $(VENV)/.installed-torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: setup.cfg $(VENV)/.installed-torch
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/.installed
