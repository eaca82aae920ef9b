# Each target first makes a virtual environment for the torch version asked for, as in `make test TORCH=2.11.0`.
TORCH ?= 2.13.0
PYTHON ?= python3
RANKS ?= 2
VENV = .venv-$(TORCH)
BIN = $(VENV)/bin
PEERS = $(VENV)/peers
OLDEST = $(VENV)/oldest
TRAINERS = llamafactory ms-swift axolotl
VERSION_llamafactory = 0.9.5
VERSION_ms-swift = 4.6.0
VERSION_axolotl = 0.19.0
# Few of the installed modules are ever imported, so Python compiles them on first use, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE
export PIP_DISABLE_PIP_VERSION_CHECK = 1

.PHONY: train api test test-fast test-oldest test-trainers test-cuda gpu-check lint benchmark modelled

# With OMP_NUM_THREADS unset, torchrun would open with a warning about it.
train: $(VENV)/example
	@OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=$(RANKS) examples/train.py $(ARGS)

test: $(VENV)/ready
	$(BIN)/pytest $(addprefix tests/,$(TIER)) $(ARGS)

test-fast: $(VENV)/ready
	$(BIN)/pytest tests/unit $(ARGS)

# This is a sample of the integration tests, on the oldest transformers that zcompile declares.
# The newer huggingface_hub registers a pytest plugin that the older one lacks.
test-oldest: $(OLDEST)/ready
	PYTHONPATH=$(CURDIR)/$(OLDEST) PYTEST_ADDOPTS="-p no:huggingface_hub" $(BIN)/pytest tests/integrations tests/distributed/parallel -m oldest --unrotated $(ARGS)

# Each trainer has an environment of its own, with the versions that it pins.
test-trainers: $(VENV)/ready $(TRAINERS:%=.venv-%-$(TORCH)/trainer)
	TRAINER_ENVIRONMENTS=.venv-%-$(TORCH) $(BIN)/pytest tests/trainers $(ARGS)

test-cuda: $(VENV)/ready
	$(BIN)/pytest tests/gpu --unrotated $(ARGS)

# The one target that installs nothing, since GPU machines often reach no package index.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

benchmark: $(VENV)/ready
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet deepspeed
	PATH="$(CURDIR)/$(BIN):$$PATH" python benchmarks/run.py $(ARGS)

modelled: $(VENV)/ready
	PYTHONPATH=benchmarks $(BIN)/python -m modelled $(ARGS)

api: $(VENV)/ready
	$(BIN)/python docs/make_api.py

# This is all that the example needs. The tests need more, which `ready` adds.
$(VENV)/example: pyproject.toml
	@echo "Installing torch $(TORCH), transformers and zcompile into $(VENV)."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --no-compile torch==$(TORCH) "transformers>=5.6" --editable .
	@touch $@

$(VENV)/ready: $(VENV)/example
	@# CUDA builds of torch bring their own Triton. The stand-in device runs Inductor's kernels in this one's interpreter.
	[ "$$(uname)" != Linux ] || $(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/pip install --quiet --no-compile triton==3.7.1
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH) --editable '.[dev]'
	@# The tests compare with DeepSpeed. It is kept apart, since other libraries change when they can import it.
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-compile --no-build-isolation --no-deps --upgrade --target $(PEERS) deepspeed==0.20.4
	touch $@

$(OLDEST)/ready: $(VENV)/ready
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(OLDEST) transformers==5.6.0 "huggingface-hub<2" "tokenizers<=0.23.0" "kernels<0.13" httpx httpcore
	touch $@

.venv-%-$(TORCH)/trainer: tests/trainers/left-out.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch==$(TORCH) uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --excludes $< torch==$(TORCH) $*==$(VERSION_$*) --editable .
	@# LLaMA-Factory imports torchaudio, whose compiled part needs CUDA. Without that part, the rest still imports.
	$(@D)/bin/python -c "import torchaudio" 2>/dev/null || rm -f $(@D)/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@
