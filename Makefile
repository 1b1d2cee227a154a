# Each target sets up .venv first. Pass overrides as: make run ARGS="seed=1 trainer.devices=2"
PYTHON ?= python3
# A TE that the system already has, as in NVIDIA's containers, stays visible.
VENV_FLAGS = $(shell $(PYTHON) -c 'import transformer_engine.pytorch' >/dev/null 2>&1 && echo --system-site-packages)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test lint gpu

run: .venv/te.installed
	$(BIN)/python -m guardtrain recipe=te_llama $(ARGS)

test: .venv/dev.installed
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/dev.installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV_FLAGS) .venv

# With a GPU, a TE that works is kept, and otherwise its compiled part is installed.
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	@if $(BIN)/python -c 'import transformer_engine.pytorch' 2>/dev/null; then \
	    echo "Keeping the Transformer Engine that works here, and its torch."; \
	    $(BIN)/python -m pip install --quiet --editable '.[$*]'; \
	else \
	    echo "Installing into .venv."; \
	    $(PIP) --editable '.[$*]' || exit 1; \
	    if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
	        echo "Installing Transformer Engine's compiled part, which may build for some minutes."; \
	        $(PIP) setuptools wheel ninja pybind11 && $(PIP) --no-build-isolation 'transformer_engine[pytorch]' \
	        || echo "That failed. To go on without the GPU: make run ARGS=trainer.accelerator=cpu" >&2; \
	    fi; \
	fi
	@touch $@
