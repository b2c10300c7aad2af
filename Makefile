PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test install

demo: $(VENV)/.base
	$(BIN)/detattack demo --audit

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

install: $(VENV)/.all

$(VENV)/.base: pyproject.toml .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e .
	touch $@

# torchattacks, a peer in the tests, pins an old `requests` that it does not need.
$(VENV)/.all: $(VENV)/.base
	$(BIN)/pip install -e ".[mmdet,mmcv-lite,transformers,onnx,art,dev]"
	$(BIN)/pip install --no-deps torchattacks==3.5.1
	touch $@
