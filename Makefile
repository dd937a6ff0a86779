PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo lint test test-unit test-all test-gpu benchmark benchmark-gpu

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/orchestrator experiment=demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow and not alone'
	$(BIN)/pytest -m alone

test-unit: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow' tests/unit

test-all: test
	$(BIN)/pytest -m slow

test-gpu: $(READY)
	$(BIN)/pytest -m 'gpu and not slow'

benchmark: $(READY)
	$(BIN)/pip install -q -c constraints.txt 'ray[train]'
	status=0; for name in cost step_time capture zoo verification plan layouts winner noise search tune scale soak; do \
	  $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

benchmark-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py
