# Every target makes what it needs in .venv. PYTHON=/path/to/python3.12 chooses the interpreter.
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
BASE := .venv/.installed
GPU := .venv/.gpu
# Installing again brings back the CUDA libraries that torch pins, so a GPU environment is completed again.
READY := $(if $(wildcard $(GPU)),$(GPU),$(BASE))

# Tests that train nothing: the configs, the plans, the rules, and that each registry is complete.
QUICK := tests/test_public_names.py tests/train/config/test_field_names.py \
	tests/train/traits/test_traits.py tests/train/traits/test_blocks.py \
	tests/train/checks/test_bad_configs.py tests/train/planning/test_plan_view.py \
	tests/train/resolve/test_kernel_choice.py tests/train/estimate/test_memory_estimate.py
# The tests start many processes, each of which would compile our modules again without a bytecode cache.
PYTEST := PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest

.PHONY: demo quick test test-slurm format lint install gpu

demo: $(READY)
	$(BIN)/python -m train model=deepseek_v3 hw=gb200 precision=fp8_mx proxy=tiny

quick: $(READY)
	$(PYTEST) -q -n 2 --dist loadfile $(QUICK)

test: $(READY)
	$(PYTEST) -n 2 --dist loadfile -m "not slurm"

test-slurm: $(READY)
	$(PYTEST) -m slurm

format: $(READY)
	$(BIN)/ruff check --quiet --select I --fix .
	$(BIN)/ruff format .

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: $(READY)

gpu: $(GPU)

$(BASE): pyproject.toml constraints.txt
	test -x $(BIN)/pip || { python=$$(PYTHON="$(PYTHON)" sh scripts/find-python.sh) && "$$python" -m venv .venv; }
	$(PIP) --editable ".[dev]"
	touch $@

# Transformer Engine's extension is compiled here, against this torch: a cached or prebuilt one may not fit.
$(GPU): $(BASE) $(wildcard requirements/*.txt)
	$(PIP) --requirement requirements/gpu-build.txt
	PATH="$(abspath $(BIN)):$$PATH" NVTE_PYTORCH_FORCE_BUILD=TRUE NVTE_BUILD_USE_NVIDIA_WHEELS=1 \
		$(PIP) --no-build-isolation --no-cache-dir --requirement requirements/gpu.txt
	$(PIP) --no-deps --requirement requirements/gpu-libraries.txt
	$(BIN)/python scripts/link-cuda-libraries.py
	$(BIN)/python -c "import torch, transformer_engine.pytorch"
	touch $@
