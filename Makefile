# Needs only Python and make: pip installs uv, and uv provides the Python that .python-version names.
PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv

.PHONY: install demo test

install: .venv/installed

demo: install
	$(BIN)/mucosa demo --out demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable . --group dev
	touch $@
