PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test install

demo: .venv/installed
	$(BIN)/mirepr train --out runs/demo --overwrite --baseline --loss pcc --encoder convnet \
		--epochs 15 --batch-size 128 --min-scale 0.5

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/installed
