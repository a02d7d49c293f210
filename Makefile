PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH_VENV ?= .venv-bench

.PHONY: run test lint bench

# Ten members in place of thirty, so that it takes a few minutes on a laptop.
run: $(VENV)/.installed
	$(BIN)/python -m calib_lightning $(or $(ARGS),method.members=10)

test: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(or $(ARGS),--numprocesses=logical --maxprocesses=4 --dist=loadfile)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python experiments/benchmarks/corruptions.py $(ARGS)
	$(BENCH_VENV)/bin/python experiments/benchmarks/attack_memory.py
	$(BENCH_VENV)/bin/python experiments/benchmarks/score.py
	$(BENCH_VENV)/bin/python experiments/benchmarks/comparison.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev,autoattack,laplace,slurm]"
	touch $@

$(BENCH_VENV)/.installed: pyproject.toml experiments/benchmarks/peers.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --editable . --requirement experiments/benchmarks/peers.txt
	touch $@
