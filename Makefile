PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH_VENV ?= .venv-bench
BENCH := $(BENCH_VENV)/bin/python experiments/benchmarks
CIFAR := $(if $(DATA),--data "$(DATA)")

.PHONY: run test lint bench

run: $(VENV)/.installed
	$(BIN)/python -m calib_lightning $(or $(ARGS),+experiment=demo)

test: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(or $(ARGS),--numprocesses=logical --maxprocesses=4 --dist=loadfile)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# DATA is a copy of CIFAR-10. Without it, the set is downloaded.
bench: $(BENCH_VENV)/.installed
	$(BENCH)/posterior.py
	$(BENCH)/training.py $(CIFAR)
	$(BENCH)/study.py $(CIFAR)
	$(BENCH)/growth.py $(CIFAR)
	$(BENCH)/corruptions.py $(ARGS)
	$(BENCH)/attack_memory.py
	$(BENCH)/score.py
	$(BENCH)/comparison.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev,autoattack,laplace,onnx,slurm]"
	touch $@

$(BENCH_VENV)/.installed: pyproject.toml experiments/benchmarks/peers.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --editable . --requirement experiments/benchmarks/peers.txt
	touch $@
