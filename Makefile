PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLD := .venv-compiled-mmcv

.PHONY: demo test install test-compiled-mmcv

demo: $(VENV)/.base
	$(BIN)/detattack demo --audit

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

install: $(VENV)/.all

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e .
	touch $@

# torchattacks, a peer in the tests, pins an old `requests` that it does not need.
$(VENV)/.all: $(VENV)/.base
	$(BIN)/pip install -e ".[mmdet,mmcv-lite,transformers,onnx,art,dev]"
	$(BIN)/pip install --no-deps torchattacks==3.5.1
	touch $@

# The mmdet tests on Python 3.10, torch 2.1 and compiled mmcv. Needs micromamba; not part of CI.
test-compiled-mmcv: $(OLD)/.ready
	$(OLD)/bin/python -m pytest tests/mmdet

$(OLD)/.ready:
	micromamba create -y -p ./$(OLD) -c conda-forge python=3.10 "mmcv=2.1.0=cpu*" torchvision pip
	$(OLD)/bin/python -m pip install "numpy<2" "opencv-python-headless<4.11" mmdet==3.3.0 pytest hypothesis safetensors tqdm jinja2 psutil
	$(OLD)/bin/python -m pip install --no-deps -e .
	touch $@
