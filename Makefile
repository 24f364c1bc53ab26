BIN := .venv/bin
TREE := build/installed
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test test-slow lint pytest

demo: .venv/installed
	$(BIN)/lhopt train --recipe demo --out $(DEMO)
	$(BIN)/lhopt run digits-mlp --policy $(DEMO)/policy.safetensors --lr 1e-4 --plot $(DEMO)/digits-mlp.png
	$(BIN)/python -m benchmarks.demo $(DEMO)/policy.safetensors

test: .venv/installed-dev
	$(MAKE) -j2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	# mypy and the import linter need the four folders laid out as they are installed.
	rm -rf $(TREE) && mkdir -p $(TREE)/lhopt_env
	cp -Rp lhopt_env/. observers agents benchmarks $(TREE)/lhopt_env
	cd $(TREE) && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p lhopt_env
	cd $(TREE) && $(abspath $(BIN))/lint-imports --config ../../pyproject.toml --no-cache

# Each of the two processes has one core, on which more threads would only wait for each other.
pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup -m 'not slow'

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow

$(BIN)/python:
	python3 -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q $(PIP_FLAGS) -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
