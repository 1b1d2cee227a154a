# Each target sets up .venv first. Pass overrides as: make run ARGS="seed=1 trainer.devices=2"
PYTHON ?= python3
# Which kernels Transformer Engine gets. KERNELS=cuda builds NVIDIA's even where there is no GPU.
ifndef KERNELS
KERNELS := $(if $(wildcard /dev/nvidia[0-9]*)$(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),cuda,reference)
endif
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install run test quick lint gpu

# The other targets install once. This one always checks the install, and repairs it.
install:
	@rm -f .venv/te-$(KERNELS).installed
	@$(MAKE) --no-print-directory .venv/te-$(KERNELS).installed

run: .venv/te-$(KERNELS).installed
	$(BIN)/python -m guardtrain recipe=te_llama $(ARGS)

test: .venv/dev-$(KERNELS).installed
	$(PYTEST) $(ARGS)

# Some tests of every package, without those that tests/conftest.py marks as slow.
quick: .venv/dev-$(KERNELS).installed
	$(PYTEST) -m "not slow" $(ARGS)

lint: .venv/dev-$(KERNELS).installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/dev-$(KERNELS).installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

.venv/%.installed: pyproject.toml constraints.txt requirements-cublas.txt
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/install.py $(subst -, ,$*)
	@touch $@
