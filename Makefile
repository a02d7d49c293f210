PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH_VENV ?= .venv-bench
BENCH_OUT ?= outputs/bench
BENCHMARKS := kernels release corruptions posterior study training attention compiling growth attack_memory score comparison
BENCH_LOGS := $(patsubst %,$(BENCH_OUT)/%.txt,gpu_tests $(BENCHMARKS))

.PHONY: run test lint bench
.NOTPARALLEL:

run: $(VENV)/.installed
	$(BIN)/python -m calib_lightning $(or $(ARGS),+experiment=demo)

test: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(or $(ARGS),--numprocesses=logical --maxprocesses=4 --dist=loadfile)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# It goes on from the last finished step. DATA is a copy of CIFAR-10; without it, the set is downloaded.
bench: $(BENCH_LOGS)
	@tail -n +1 $^

$(BENCH_OUT)/gpu_tests.txt: | $(VENV)/.installed
	mkdir -p $(@D)
	$(BIN)/python -m pytest -q tests/test_gpu.py > $@.partial || { cat $@.partial; false; }
	mv $@.partial $@

$(BENCH_OUT)/corruptions.txt: OPTIONS = $(ARGS)
$(BENCH_OUT)/comparison.txt: OPTIONS =
$(BENCH_OUT)/%.txt: OPTIONS ?= $(if $(DATA),--data "$(DATA)")
$(BENCH_OUT)/%.txt: | $(BENCH_VENV)/.installed
	mkdir -p $(@D)
	$(BENCH_VENV)/bin/python experiments/benchmarks/$*.py $(OPTIONS) > $@.partial
	mv $@.partial $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev,autoattack,laplace,onnx,slurm]"
	touch $@

$(BENCH_VENV)/.installed: pyproject.toml experiments/benchmarks/peers.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --editable . --requirement experiments/benchmarks/peers.txt
	touch $@
