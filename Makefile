PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
IN_PARALLEL := --numprocesses=logical --maxprocesses=4 --dist=loadfile
BENCH_VENV ?= .venv-bench
BENCH_OUT ?= outputs/bench
BENCHMARKS := commands shortcuts operators corruptions posterior study training signature dry_run attention compiling growth monitor_memory attack_memory score comparison
BENCH_LOGS := $(patsubst %,$(BENCH_OUT)/%.txt,gpu_tests $(BENCHMARKS))

GPU_OUT ?= outputs/gpu
GPU_LOGS := $(patsubst %,$(GPU_OUT)/%.txt,tests dry_run signature vgg16_baseline vgg16 benchmark_training benchmark_signature)
CALIB := $(BIN)/python -m calib_lightning
SIGNATURE := +experiment=vit_cifar100_swagbm $(if $(CIFAR100),data.root="$(CIFAR100)")
TWO_EPOCHS := trainer.max_epochs=2 method.start=0 data.validation=0.02 data.holdout=0.02 data.limit_test=500 \
	corruption.severities=3 attack.quick_pgd.steps=2
VGG16 := +experiment=vgg16_cifar10_swagbm $(if $(CIFAR10),data.root="$(CIFAR10)") corruption=none attack=none
ifeq ($(SCALE),small)
SIGNATURE += model.image_size=32 data.limit_train=400 method.rank=2 method.members=2 attack.limit=8
TWO_EPOCHS += data.limit_test=100
VGG16 += data.limit_train=1500 data.limit_test=200 trainer.max_epochs=4 method.members=2
endif

# A cluster's login node has no devices to time.
STEPS ?= runs saliency $(if $(filter slurm submitit_slurm,$(LAUNCHER)),,timings) page
PAPER = $(BIN)/python -m experiments.paper $(if $(PAPER_OUT),--out "$(PAPER_OUT)") $(if $(SEEDS),--seeds $(SEEDS)) \
	$(if $(JOBS),--jobs $(patsubst %,'%',$(JOBS))) --launcher="$(LAUNCHER)" --settings="$(ARGS)" \
	$(if $(CIFAR10),--cifar10 "$(CIFAR10)") $(if $(CIFAR100),--cifar100 "$(CIFAR100)") \
	$(if $(MNIST),--mnist "$(MNIST)") $(if $(IMAGENET),--imagenet "$(IMAGENET)")

.PHONY: run test test-all lint site bench gpu paper paper-dry-run
.NOTPARALLEL:

run: $(VENV)/.installed
	$(BIN)/python -m calib_lightning $(or $(ARGS),+experiment=demo)

test: $(VENV)/.installed
	$(PYTEST) $(or $(ARGS),$(IN_PARALLEL) -m "not slow")

# MARK=slow runs only what `make test` leaves out.
test-all: $(VENV)/.installed
	$(PYTEST) $(IN_PARALLEL) -m "$(MARK)"

site: $(VENV)/.installed
	$(BIN)/mkdocs build --strict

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
$(BENCH_OUT)/commands.txt $(BENCH_OUT)/comparison.txt $(BENCH_OUT)/dry_run.txt $(BENCH_OUT)/monitor_memory.txt: OPTIONS =
$(BENCH_OUT)/%.txt: OPTIONS ?= $(if $(DATA),--data "$(DATA)")
$(BENCH_OUT)/%.txt: | $(BENCH_VENV)/.installed
	mkdir -p $(@D)
	$(BENCH_VENV)/bin/python experiments/benchmarks/$*.py $(OPTIONS) > $@.partial
	mv $@.partial $@

# It goes on from where it was stopped. CIFAR10 and CIFAR100 are copies of the data, and SCALE=small suits a CPU.
gpu: $(GPU_LOGS)
	@$(BIN)/python experiments/gpu_table.py $(GPU_OUT)

$(GPU_OUT)/tests.txt: STEP = $(BIN)/python -m pytest tests/test_gpu.py
$(GPU_OUT)/dry_run.txt: STEP = $(CALIB) $(SIGNATURE) dry_run=true
$(GPU_OUT)/signature.txt: STEP = $(CALIB) $(SIGNATURE) $(TWO_EPOCHS) out=$(GPU_OUT)/signature
$(GPU_OUT)/vgg16_baseline.txt: STEP = $(CALIB) $(VGG16) task=train method.predictors=sgd out=$(GPU_OUT)/vgg16
$(GPU_OUT)/vgg16.txt: STEP = $(CALIB) $(VGG16) out=$(GPU_OUT)/vgg16
$(GPU_OUT)/benchmark_%.txt: STEP = $(BIN)/python experiments/benchmarks/$(*:benchmark_%=%).py $(if $(CIFAR10),--data "$(CIFAR10)")
$(GPU_OUT)/%.txt: | $(VENV)/.installed
	mkdir -p $(@D)
	$(STEP) > $@.partial || { cat $@.partial; false; }
	mv $@.partial $@

# The tables and figures of both papers, as one page. It goes on from where it was stopped. See docs/papers.md.
paper: | $(VENV)/.installed
	$(PAPER) --scale $(or $(SCALE),small) --steps $(STEPS)

paper-dry-run: | $(VENV)/.installed
	$(PAPER) --scale $(or $(SCALE),full) --steps dry_run

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev,autoattack,laplace,onnx,slurm]"
	touch $@

$(BENCH_VENV)/.installed: pyproject.toml experiments/benchmarks/peers.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --editable . --requirement experiments/benchmarks/peers.txt
	touch $@
