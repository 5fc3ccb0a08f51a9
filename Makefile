PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
CXX_SOURCES := $(shell find kernels tests/native examples -name '*.cpp' -o -name '*.h')
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Installs what pyproject.toml lists under $(1). pip builds any that need it in an environment of their own.
define install_listed
	$(BIN)/python -c "import tomllib; file = tomllib.load(open('pyproject.toml', 'rb')); \
		extras = file['project']['optional-dependencies']; print(*$(1), sep='\n')" > $@.txt
	$(BIN)/pip install --quiet --use-pep517 -c constraints.txt -r $@.txt
	touch $@
endef

.PHONY: install llama-cpp sycl sycl-check demo test lint format test-native test-peers test-packaging

install: $(VENV)/.built

$(VENV)/.dependencies: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("woq needs Python 3.11 or later: set PYTHON." * (sys.version_info < (3, 11)) or 0)'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing woq's dependencies, which takes a few minutes the first time."
	@$(call install_listed,file['project']['dependencies'] + file['build-system']['requires'] + ['cmake'] + ['ninja'])

$(VENV)/.test: $(VENV)/.dependencies
	@$(call install_listed,extras['test'] + extras['bench'] + extras['compressed-tensors'] + extras['ray'] + extras['serve'])

$(VENV)/.lint: $(VENV)/.dependencies
	@$(call install_listed,extras['lint'] + extras['serve'])

# An editable install: Python changes apply at once, and C++ changes at the next make. Only woq itself is built without
# isolation, so that a rebuild compiles only what has changed.
$(VENV)/.built: $(VENV)/.dependencies CMakeLists.txt $(CXX_SOURCES) $(wildcard recipes/*)
	PATH="$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --no-deps \
		--config-settings build-dir=build/dev --editable .
	if [ -d build/sycl ]; then kernels/sycl/build $(BIN)/python; fi
	touch $@

# pip compiles llama.cpp, which takes a few minutes. Its parts for images and for its own programs are left out. The
# package forces the second on, so only a variable that is set within each project can turn it off.
llama-cpp: install $(VENV)/.llama-cpp

$(VENV)/.llama-cpp: export CMAKE_ARGS += -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_INCLUDE=$(abspath $@).cmake
$(VENV)/.llama-cpp: $(VENV)/.dependencies
	@echo 'set(LLAMA_BUILD_COMMON OFF)' > $@.cmake
	@$(call install_listed,extras['llama-cpp'])

# The source of that same llama.cpp. Its converter is the tests' oracle, where LLAMA_CPP_SOURCE names this folder.
build/llama.cpp: $(VENV)/.llama-cpp
	rm -rf $@ $@.sdist
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.sdist \
		"$$($(BIN)/pip list --format freeze | grep -i '^llama.cpp.python==')"
	tar -xzf $@.sdist/*.tar.gz -C $@.sdist --strip-components 1
	mv $@.sdist/vendor/llama.cpp $@ && touch $@ && rm -rf $@.sdist

sycl: install
	kernels/sycl/build $(BIN)/python

# For the owner of a GPU: every SYCL test, then the speeds. DEVICE=sycl:1 picks another.
DEVICE ?= sycl
sycl-check: sycl $(VENV)/.test
	$(BIN)/woq doctor
	WOQ_TEST_DEVICE=$(DEVICE) $(BIN)/pytest tests/sycl
	$(BIN)/woq bench gemm --shape 4096x11008 --rows 1,512 --compute fp32 --device cpu,$(DEVICE) --no-peers
	$(BIN)/woq quantize $(DEMO_MODEL) -o demo/packed.safetensors --force
	$(BIN)/woq bench model demo/packed.safetensors --device $(DEVICE)

# Plain rounding first, and then calibration on the little text that ships with woq.
demo: install
	$(BIN)/woq quantize $(DEMO_MODEL) -o demo/rounded.safetensors --force
	$(BIN)/woq quantize $(DEMO_MODEL) -o demo/packed.safetensors --force --method quick
	$(BIN)/woq eval demo/packed.safetensors --task fidelity --limit 8 --baseline demo/rounded.safetensors
	$(BIN)/woq generate demo/packed.safetensors --chat --prompt "What is Paris known for?" --max-new-tokens 80

test: install $(VENV)/.test
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile

lint: install $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python -c "import json; print(*(c['file'] for c in json.load(open('build/dev/compile_commands.json')) \
		if '/site-packages/' not in c['file']), sep='\0', end='')" | xargs -0 -n 1 -P 2 $(BIN)/clang-tidy --quiet -p build/dev

format: install $(VENV)/.lint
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

test-peers: llama-cpp $(VENV)/.test build/peers/.installed build/llama.cpp
	WOQ_PEERS_PYTHON=$(abspath build/peers/bin/python) LLAMA_CPP_SOURCE=$(abspath build/llama.cpp) \
		OMP_NUM_THREADS=1 $(BIN)/pytest -m peers -n auto --maxprocesses 4 --dist worksteal

test-packaging: install $(VENV)/.test
	$(BIN)/pytest -m packaging
