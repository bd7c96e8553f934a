# `make demo` and `make test` set up all that they need. PYTHON must be 3.12 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench

demo: .venv/base
	$(BIN)/python examples/toenail.py

test: .venv/dev
	$(BIN)/python -m compileall -q pgmm models
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs
	rm -rf docs/generated
	$(BIN)/sphinx-build -W -E -q -c docs . build/site

bench: .venv/bench .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m long
	$(BIN)/python benchmarks/run.py --write docs/benchmarks.md

.venv/base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev .venv/docs .venv/bench: .venv/base
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@
