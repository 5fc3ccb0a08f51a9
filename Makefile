PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
CXX_SOURCES := $(shell find kernels tests/native examples -name '*.cpp' -o -name '*.h')
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M

.PHONY: install sycl sycl-check demo test lint format test-native test-peers test-packaging

install: $(VENV)/.built

$(VENV)/.tools: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("woq needs Python 3.11 or later: set PYTHON." * (sys.version_info < (3, 11)) or 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet scikit-build-core nanobind cmake ninja
	touch $@

# An editable install: Python changes apply at once, and C++ changes at the next make.
$(VENV)/.built: $(VENV)/.tools CMakeLists.txt $(CXX_SOURCES) $(wildcard recipes/*)
	PATH="$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation -c constraints.txt \
		--config-settings build-dir=build/dev --editable '.[dev]'
	if [ -d build/sycl ]; then kernels/sycl/build $(BIN)/python; fi
	touch $@

sycl: install
	kernels/sycl/build $(BIN)/python

# For the owner of a GPU: every SYCL test, then the speeds. DEVICE=sycl:1 picks another.
DEVICE ?= sycl
sycl-check: sycl
	$(BIN)/woq doctor
	WOQ_TEST_DEVICE=$(DEVICE) $(BIN)/pytest tests/sycl
	$(BIN)/woq bench gemm --shape 4096x11008 --rows 1,512 --compute fp32 --device cpu,$(DEVICE) --no-peers
	$(BIN)/woq quantize $(DEMO_MODEL) -o demo/packed.safetensors --force
	$(BIN)/woq bench model demo/packed.safetensors --device $(DEVICE)

demo: install
	$(BIN)/woq quantize $(DEMO_MODEL) -o demo/packed.safetensors --force
	$(BIN)/woq eval demo/packed.safetensors --task fidelity --limit 4
	$(BIN)/woq inspect demo/packed.safetensors --verify

test: install
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python -c "import json; print(*(c['file'] for c in json.load(open('build/dev/compile_commands.json')) \
		if '/site-packages/' not in c['file']), sep='\0', end='')" | xargs -0 -n 1 -P 2 $(BIN)/clang-tidy --quiet -p build/dev

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_SOURCES)

test-native: install
	PATH="$(BIN):$$PATH" tests/native/run model address thread arm

# They pin other versions than woq does.
build/peers/.installed: constraints.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet -c constraints.txt llmcompressor==0.15.0 auto-round==0.16.1
	touch $@

test-peers: install build/peers/.installed
	WOQ_PEERS_PYTHON=$(abspath build/peers/bin/python) $(BIN)/pytest -m peers tests/formats

test-packaging: install
	$(BIN)/pytest -m packaging
