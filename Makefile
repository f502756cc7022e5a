PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cuda

.PHONY: demo test gpu install

demo: .venv/installed
	$(BIN)/mirepr train --out runs/demo --overwrite --baseline

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# The CUDA tests, then the tables for docs/speed.md. Without a GPU, `make gpu DEVICE=cpu SIZE=--tiny` checks the scripts.
gpu: .venv/installed-dev
	$(BIN)/python -c "from mirepr.hardware import choose_device; choose_device('$(DEVICE)')"
	$(BIN)/pytest -q -k "cuda or on_a_gpu" tests
	$(BIN)/python evaluation/loss_speed.py --device $(DEVICE) $(SIZE) --tables lightly autocast options hosts
	$(BIN)/python evaluation/loss_memory.py --device $(DEVICE) $(SIZE)
	$(BIN)/python evaluation/loss_text.py --device $(DEVICE) $(SIZE) --mini-batch-size 256
	$(BIN)/python evaluation/swap.py --device $(DEVICE) --data shapes --encoder convnet --optimizers adamw \
		--losses lightly infonce pcc $(if $(SIZE),--epochs 1 --seeds 1,--epochs 20 --seeds 2)
	$(BIN)/python evaluation/loss_speed.py --device $(DEVICE) $(SIZE) --tables fused

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/installed
