# Each target builds what it needs. JAX_DEFORM_CUDA chooses whether and how the CUDA kernels are built.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml $(shell find csrc jax_deform -type f ! -name '*.pyc' ! -name '*.so')
WITHOUT_A_GPU := JAX_PLATFORMS=cpu PYTHONPATH=$(abspath $(VENV)/gpu-compiler)

.PHONY: demo test examples oracles torchax lint docs benchmark many-cores gpu-compile gpu-table gpu-wheel gpu-rebuild gpu-check
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-examples
	$(BIN)/python examples/scaled_mnist.py $(ARGS)

test: $(VENV)/extra-test
	$(BIN)/pytest -q -n auto $(ARGS)

examples: $(VENV)/extra-test
	$(BIN)/pytest -q -n auto -m training $(ARGS)

oracles: $(VENV)/extra-test $(VENV)/extra-peers
	$(BIN)/pytest -q -n auto -m "oracle or network" $(ARGS)

torchax: $(VENV)/torchax/installed
	$(VENV)/torchax/bin/python -P -m pytest -q -m torchax tests/torchax_example $(ARGS)

lint: $(VENV)/extra-test $(VENV)/extra-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find csrc tests -name '*.h' -o -name '*.cc' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror

docs: $(VENV)/extra-docs
	$(BIN)/mkdocs build --strict $(ARGS)

benchmark: $(VENV)/extra-benchmark
	$(BIN)/python -m benchmarks --output docs/benchmarks $(ARGS)

many-cores: $(VENV)/extra-examples
	$(BIN)/python -m benchmarks.many_cores --output docs/benchmarks $(ARGS)

gpu-compile: $(VENV)/extra-test $(VENV)/gpu-compiler
	$(WITHOUT_A_GPU) $(BIN)/pytest -q -n auto -m gpu_compiler tests/gpu_compiler $(ARGS)

gpu-table: $(VENV)/extra-test $(VENV)/gpu-compiler
	$(WITHOUT_A_GPU) $(BIN)/python -m benchmarks.compiled $(ARGS)

gpu-wheel:
	scripts/gpu-wheel.sh $(ARGS)

gpu-rebuild:
	scripts/gpu-wheel.sh here

gpu-check:
	scripts/gpu-check.sh

gpu-check-%:
	scripts/gpu-check.sh $*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Another choice rebuilds the wheel.
$(VENV)/cuda-%: | $(BIN)/python
	rm -f $(VENV)/cuda-*
	touch $@

# Everything runs on a built wheel, as users have it.
$(VENV)/installed: $(SOURCES) $(VENV)/cuda-$(or $(JAX_DEFORM_CUDA),AUTO) | $(BIN)/python
	rm -rf $(VENV)/wheel
	$(BIN)/pip wheel --no-deps --wheel-dir $(VENV)/wheel .
	$(BIN)/pip install --quiet --no-deps --force-reinstall $(VENV)/wheel/*.whl
	touch $@

$(VENV)/extra-%: $(VENV)/installed
	$(BIN)/pip install --quiet "$$(echo $(VENV)/wheel/*.whl)[$*]"
	touch $@

# torchax needs an older PyTorch than the oracles do, so it has its own venv. That holds only the pinned packages of the
# extra `torchax`. Through a .pth file it borrows the rest, our wheel and PyTorch's gigabytes of CUDA libraries included.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
TORCHAX_EXTRA := -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["torchax"], sep="\n")'
$(VENV)/torchax/installed: pyproject.toml | $(VENV)/extra-test $(VENV)/extra-peers
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile --ignore-installed $$($(BIN)/python $(TORCHAX_EXTRA) | grep ==)
	touch $@

# JAX's CUDA plugin, ptxas and libdevice, without cuBLAS or cuDNN. In a folder of their own, other targets never load them.
$(VENV)/gpu-compiler: | $(VENV)/extra-test
	rm -rf $@.part
	jaxlib=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(BIN)/pip install --quiet --no-deps --target $@.part jax-cuda13-pjrt==$$jaxlib jax-cuda13-plugin==$$jaxlib \
	  'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*'
	mv $@.part $@
