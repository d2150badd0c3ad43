PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The Python that has TensorRT, for `make test-gpu`.
TENSORRT_PYTHON ?= $(BIN)/python

# The images and labels that the trained detectors are measured on.
BCCD ?= ../shared/data/bccd
export TRT_DEFORM_BCCD := $(BCCD)

.PHONY: demo test lint models test-gpu

# With a GPU the demo runs on TensorRT; without one it builds with TensorRT-RTX.
DEMO_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),tensorrt,rtx)

demo: $(VENV)/demo.$(DEMO_EXTRA).installed
	$(BIN)/trt-deform demo

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

models: $(VENV)/test.installed
	$(BIN)/python -m tests.engines.models build/models
	$(BIN)/python -m tests.graph.zoo build/models
	test ! -d $(BCCD) || $(BIN)/python -m benchmarks.detectors build/models $(BCCD)/val

test-gpu: models
	$(BIN)/pytest --gpu tests/kernels tests/device/library/test_plugin_v3_gpu.py
	$(TENSORRT_PYTHON) -m pytest --gpu tests/engines tests/device --ignore tests/device/library/test_plugin_v3_gpu.py
	$(TENSORRT_PYTHON) -m pytest --gpu -m gpu tests/boards/test_jetpack4.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The name lists the extras, with dots between them.
comma := ,
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$(subst .,$(comma),$*)]'
	touch $@
