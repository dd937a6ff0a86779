PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo lint test test-unit test-all test-gpu benchmark benchmark-gpu gpu-check

install: $(READY)

# pip picks the build of torch that this machine is set up for; uv is far quicker at the rest.
# Ranks write no bytecode, so it is compiled here. Some packages ship files that do not compile.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt torch uv
	$(BIN)/uv pip install -q --python $(BIN)/python -c constraints.txt -e '.[dev]'
	-$(BIN)/python -m compileall -qq -j0 -x '/(tests?|cfnlint|databricks|rllib|pip)/' .venv/lib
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
	status=0; for name in cost step_time capture zoo verification plan layouts winner apply noise search tune scale soak; do \
	  $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

benchmark-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

# It installs nothing, since a GPU machine may have no network.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --device $(DEVICE)
