BIN := .venv/bin
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test lint pytest

demo: .venv/installed
	$(BIN)/lhopt train --recipe demo --out $(DEMO)
	$(BIN)/lhopt run digits-mlp --policy $(DEMO)/policy.safetensors --lr 1e-4 --plot $(DEMO)/digits-mlp.png
	$(BIN)/python -m benchmarks.demo $(DEMO)/policy.safetensors

test: .venv/installed-dev
	$(MAKE) -j2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup

$(BIN)/python:
	python3 -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
