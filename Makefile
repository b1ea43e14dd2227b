PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup train test test-kills test-slow test-slurm test-gpu test-multi-gpu bench lint
.DEFAULT_GOAL := help

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## /{printf "  %-15s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: $(READY) ## Build .venv with the tried versions

# The pip that comes with Python 3.11 takes nearly twice as long to install all this.
# Compiling every installed file takes minutes. Two imports, side by side, compile those that a run needs.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade --constraint constraints.txt pip
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'import datasets, matplotlib.figure, scipy.stats, sympy, wandb' & \
		$(BIN)/python -c 'import capstan.config.parts' && wait $$!
	touch $@

train: setup ## Train `tiny` on the CPU; ARGS='...' passes overrides
	$(BIN)/python train.py $(ARGS)

test: setup ## Run the tests that need no GPU
	$(BIN)/python -m pytest -n 3 --dist worksteal -m 'not gpu and not slow' $(ARGS)

test-kills: setup ## Kill a run 20 times, and check that it ends bit-identical
	$(BIN)/python -m pytest -m slow -rP --show-capture=stdout tests/runs/test_kills.py

test-slow: setup ## Run those kills and the other tests that `make test` has no time for
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

# In namespaces of its own, the cluster has only loopback and leaves no process. glibc wants a second address there.
test-slurm: setup ## Run jobs on a private Slurm cluster; needs root, slurm-wlm and munge
	unshare --net --pid --fork --kill-child --mount-proc sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && \
		CAPSTAN_TEST_SLURM=1 $(BIN)/python -m pytest tests/runs/test_slurm.py $(ARGS)'

test-gpu: setup ## Run the kernel and GPU tests on a CUDA GPU
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA GPU")'
	$(BIN)/python -m pytest -n 4 -m '(gpu or kernel) and not slow' $(ARGS)

test-multi-gpu: setup ## Check that all GPUs here train as one does, stop and resume, and print how they scale
	$(BIN)/python -c 'import sys, torch; torch.cuda.device_count() > 1 or sys.exit("make test-multi-gpu needs two CUDA GPUs or more")'
	$(BIN)/python -m pytest -m gpu -rP --show-capture=stdout tests/runs/test_multi_gpu.py $(ARGS)

bench: setup ## Time whole steps and single ops on a GPU; needs CORPUS=folder
	$(BIN)/python -m benchmarks.steps $(CORPUS) --ops $(ARGS)

lint: setup ## Run ruff on all code, and mypy and the import rules on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
