# make run [IMAGE=photo.jpg] [CONFIG=configs/cuda.toml]
# make bench [ARGS="--layers 'resnet*'"]
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The extra with NVIDIA's libraries follows the cuDNN that is installed, which it must not replace, or else the
# driver. The tests need those libraries without a driver too, and the PyTorch that they install is for CUDA 13.
INSTALLED_CUDA = $(firstword $(foreach n,12 13,$(if $(wildcard $(VENV)/lib/*/site-packages/nvidia_cudnn_cu$(n)-*),cuda$(n))))
DRIVERS_CUDA = $(if $(shell command -v nvidia-smi),$(if $(shell nvidia-smi | grep 'Version: 12\.'),cuda12,cuda13))
CUDA = $(or $(INSTALLED_CUDA),$(if $(filter examples,$*),$(DRIVERS_CUDA),cuda13))
BUILT := $(VENV)/built
C_SOURCES := $(shell find convengine plugins -name '*.[ch]')
NATIVE_SOURCES := $(shell find convengine plugins examples tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

# Two workers share the cores, so their idle threads must sleep.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal
# Python compiles the few modules that are used, once. pip would take minutes over all of them.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
ASAN := build/asan

.PHONY: run test test-long test-huge test-avx2 test-asan bench clean

run: $(VENV)/examples.stamp
	@$(BIN)/python -m examples.classify $(if $(IMAGE),"$(IMAGE)") $(if $(CONFIG),--config "$(CONFIG)")

test: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	$(PYTEST) $(ARGS)

test-long: $(VENV)/bench.stamp $(VENV)/exporters $(VENV)/quantizers
	$(PYTEST) --long -m long
	$(PYTEST) --seeds 24 tests/test_properties.py tests/test_cpu_steps.py tests/test_files.py tests/test_limits.py \
		tests/test_families.py tests/test_graph_properties.py tests/test_training_steps.py \
		tests/test_training_layers.py tests/test_quantized_calls.py tests/test_quantized_graphs.py $(ARGS)

test-huge: $(VENV)/dev.stamp
	$(BIN)/pytest --huge -m huge $(ARGS)

test-avx2: $(VENV)/dev.stamp
	$(PYTEST) --avx2 --seeds 8 -m "not gpu" tests/test_conformance.py tests/test_hard_cases.py \
		tests/test_operations.py tests/test_properties.py tests/test_quantized_calls.py $(ARGS)

# libstdc++ is preloaded for the sanitizer's sake, which must see where exceptions are thrown from.
# Under the sanitizer, NVRTC does not find its second library.
test-asan: $(VENV)/dev.stamp
	CFLAGS="-fsanitize=address" LDFLAGS="-fsanitize=address" \
		$(BIN)/python setup.py --quiet build --build-base $(ASAN) --build-lib $(ASAN)/lib
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=$(ASAN)/lib $(PYTEST) -o pythonpath="$(ASAN)/lib ." \
		-m "not gpu" tests/test_sanitized.py tests/test_warm_path.py tests/test_torch_shortcuts.py tests/test_launch_modules.py \
		tests/test_executor.py tests/test_native_plans.py tests/test_cpu_steps.py tests/test_training_steps.py \
		tests/test_training_layers.py --deselect tests/test_training_layers.py::test_the_kernels_compile $(ARGS)

bench: $(VENV)/bench.stamp $(VENV)/exporters
	@$(BIN)/python -m benchmarks $(ARGS)

# benchmarks/export.py finds these, and says why they lie apart. This torchvision goes with the tests' PyTorch.
$(VENV)/exporters: | $(BIN)/python
	$(INSTALL) --no-deps --target $@ "timm~=1.0" "torchvision~=0.28.0"

$(VENV)/quantizers: | $(BIN)/python
	$(INSTALL) --no-deps --target $@ "torchao~=0.18.0"

clean:
	find convengine plugins -name '*.so' -delete
	rm -rf $(VENV) plugins/onednn/convengine_onednn/lib build *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BUILT): pyproject.toml setup.py $(C_SOURCES) | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

# An extra's packages. pip reads them from the package that is installed, and compiles nothing.
$(VENV)/%.stamp: $(BUILT)
	$(INSTALL) "convengine[$*$(CUDA:%=,%)]"
	@touch $@
