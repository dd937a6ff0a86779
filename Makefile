PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
MINIMAL := .venv/.minimal
READY := .venv/.ready
UV_INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python -c constraints.txt
# Ranks write no bytecode, so what they may import is compiled here. Some files do not compile.
COMPILE := $(BIN)/python -m compileall -qq -j0 -x '/(tests?|testing/_internal|physics|cfnlint|databricks|plotly|rllib|pip)/'

.PHONY: minimal install demo lint test test-unit test-all test-gpu benchmark benchmark-gpu gpu-check

# orchestrator alone.
minimal: $(MINIMAL)

# With all that the tests and benchmarks need.
install: $(READY)

# pip picks the build of torch that this machine is set up for; uv is far quicker at the rest.
$(MINIMAL): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt torch uv
	$(UV_INSTALL) -e .
	$(COMPILE) $(addprefix .venv/lib/python*/site-packages/,torch numpy sympy networkx) || true
	touch $@

$(READY): $(MINIMAL)
	$(UV_INSTALL) -e '.[dev]'
	$(COMPILE) .venv/lib || true
	touch $@

demo: $(MINIMAL)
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
	$(UV_INSTALL) 'ray[train]'
	status=0; for name in cost step_time capture zoo verification plan layouts winner apply noise precision search tune scale soak; do \
	  $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

benchmark-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

# It installs nothing, since a GPU machine may have no network.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --device $(DEVICE)
