PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The Python that has TensorRT, for `make test-gpu`.
TENSORRT_PYTHON ?= $(BIN)/python

# The images and labels that the trained detectors are measured on.
BCCD ?= ../shared/data/bccd
export TRT_DEFORM_BCCD := $(BCCD)
CALIBRATION = $(wordlist 1,100,$(sort $(wildcard $(BCCD)/train/*.jpg)))

# Many container images set this. Each process that a test starts would then compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test test-all suite boards lint hooks models test-gpu

# With a GPU the demo runs on TensorRT; without one it builds with TensorRT-RTX.
DEMO_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),tensorrt,rtx)

demo: $(VENV)/demo.$(DEMO_EXTRA).installed
	$(BIN)/trt-deform demo

# The tests that compile nothing and export no large model.
QUICK := tests/test_layout.py tests/graph/compat/test_targets.py tests/graph/fusion \
	tests/graph/precision tests/graph/passes tests/export/tracing/test_checks.py \
	tests/docs/test_references.py \
	$(addprefix tests/device/,comparison formats runtime system cli/test_cli.py)

# With several threads each, the workers would spend their time waiting for one another.
# By default the files with the fewest tests go last, and those are the slowest.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

check: lint
	$(PYTEST) -q -m "not gpu" $(QUICK)

# Installing and linting use one core, so the boards' libraries are compiled meanwhile.
test: $(VENV)/images.installed
	$(MAKE) -j2 suite boards

test-all:
	$(MAKE) test MARKS=

MARKS := not slow
suite: lint
	$(PYTEST) -m "$(MARKS)"

# The tests report a failure of this, and skip on a machine that cannot cross-compile.
boards: $(VENV)/images.installed
	-$(BIN)/python -m tools.cross_compile

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find plugins tests -regex '.*\.\(cpp\|cu\|cuh\|h\)' -exec $(BIN)/clang-format --dry-run -Werror {} +
	$(BIN)/mypy

hooks: $(VENV)/test.installed
	$(BIN)/pre-commit install

models: $(VENV)/test.installed
	$(BIN)/python -m tests.engines.models build/models
	$(BIN)/python -m tests.graph.zoo build/models
	$(BIN)/python -m tests.engines.sourced build/models
	$(BIN)/python -m tests.engines.candidates build/models
	test ! -d $(BCCD) || $(BIN)/python -m benchmarks.detectors build/models $(BCCD)/val
	test ! -d $(BCCD) || $(BIN)/python -m benchmarks.detectors build/models $(BCCD)/val --raw --suffix _raw
	test ! -d $(BCCD) || $(BIN)/python -m benchmarks.detectors build/models $(BCCD)/val --dynamic --examples 4 --suffix _batch
	test ! -d $(BCCD) || for name in centernet rtdetr; do \
		$(BIN)/python -m benchmarks.detectors.accuracy build/models/$$name.onnx $(BCCD) --source RGB --json build/models/$$name.accuracy.json && \
		$(BIN)/trt-deform quantize build/models/$$name.onnx --calibration $(CALIBRATION) || exit; done

test-gpu: models
	$(BIN)/pytest --gpu tests/kernels tests/device/library/test_plugin_v3_gpu.py
	$(TENSORRT_PYTHON) -m pytest --gpu tests/engines tests/device --ignore tests/device/library/test_plugin_v3_gpu.py
	$(TENSORRT_PYTHON) -m pytest --gpu -m gpu tests/boards/test_jetpack4.py tests/boards/test_cpp_example.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The name lists the extras, with dots between them.
comma := ,
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e '.[$(subst .,$(comma),$*)]'
	touch $@
