# make run [IMAGE=photo.jpg] [CONFIG=configs/cuda.toml]
# make bench [ARGS="--layers 'resnet*'"]
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Where there is an NVIDIA driver, the CUDA libraries are installed too.
CUDA := $(if $(shell command -v nvidia-smi),.[cuda])
NATIVE_SOURCES := $(shell find convengine plugins tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

.PHONY: run test bench clean

run: $(VENV)/examples.stamp
	@$(BIN)/python -m examples.classify $(if $(IMAGE),"$(IMAGE)") $(if $(CONFIG),--config "$(CONFIG)")

# Two workers share the cores, so their idle threads must sleep.
test: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

bench: $(VENV)/bench.stamp
	@$(BIN)/python -m benchmarks $(ARGS)

clean:
	find convengine plugins -name '*.so' -delete
	rm -rf $(VENV) build *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.stamp: pyproject.toml setup.py $(filter-out tests/%,$(filter %.c %.h,$(NATIVE_SOURCES))) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(if $(CUDA),$(BIN)/python -m pip install --quiet --editable "$(CUDA)")
	@touch $@
