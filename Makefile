PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
TOOLS := PATH="$(abspath $(BIN)):$$PATH"
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
LLAMA_CPP := CMAKE_ARGS="-DLLAVA_BUILD=OFF" $(PIP) --no-binary llama-cpp-python llama-cpp-python
SOURCES := toolkit graphs eager ops
# An editable install serves Python files live, but must be made again when one is added or any C++ changes.
NATIVE := CMakeLists.txt $(wildcard eager/cpu/*/*.cpp eager/cpu/*/*.h)
MODULES := $(shell find $(SOURCES) -name '*.py' -o -name '*.cu*' | sort | cksum | cut -d' ' -f1)
INSTALLED := $(VENV)/installed-$(MODULES)

.PHONY: demo test test-long long-tests soak lint wheel gpu install

demo: $(INSTALLED)
	$(BIN)/graphswitch generate "Why is the sky blue?" --max-new-tokens 96

# One thread for each of two processes is faster than two for one. Tests of threading set their own count.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist worksteal

test: $(INSTALLED)
	$(PYTEST) -m 'not long' $(ARGS)

test-long: long-tests sanitize oldest

# The tests that `test` leaves out. Only here is tests/long collected, since it needs more packages.
long-tests: $(INSTALLED) build/llama_cpp/source build/clients/installed wheel
	$(LLAMA_CPP)
	$(PIP) lm-eval lm-format-enforcer trl langchain-openai tenacity sentencepiece
	$(PYTEST) -m long -o norecursedirs=__pycache__ $(ARGS)

build/clients/installed: tests/long/clients.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

# Ten minutes, or ARGS="--seconds 3600".
soak: $(INSTALLED)
	$(BIN)/python -m pytest tests/long/test_soak.py --capture=no $(ARGS)

lint: $(INSTALLED) build/view
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/view $(BIN)/mypy --strict -p graphswitch
	MYPYPATH=build/view $(BIN)/mypy --strict benchmarks examples docs/generated.py
	@# -S keeps the editable install's import hook out of the way, so that the links are what is read.
	PYTHONPATH=build/view:$$(echo $(VENV)/lib/python*/site-packages) $(BIN)/python -S $(BIN)/lint-imports --no-cache

# One file with every instruction set. It needs no compiler, and bundles no library.
wheel: $(INSTALLED)
	rm -rf build/wheel dist
	$(PIP) auditwheel patchelf
	$(TOOLS) $(PIP:install=wheel) --no-deps --no-build-isolation --config-settings build-dir=build/native --wheel-dir build/wheel .
	$(TOOLS) auditwheel repair --wheel-dir dist build/wheel/*.whl

# It takes torch from $(PYTHON), and puts whatever else that lacks into a folder of its own.
gpu:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt $(NATIVE) | $(BIN)/python
	@echo "Installing into $(VENV) and compiling the kernels; this takes a few minutes."
	$(PIP) scikit-build-core nanobind cmake ninja
	$(TOOLS) $(PIP) --no-build-isolation --config-settings build-dir=build/native --editable '.[dev]'
	@rm -f $(VENV)/installed-* && touch $@

# Links shaped like the installed package, for mypy, the import check and editors.
.PHONY: build/view
build/view:
	@rm -rf $@ && mkdir -p $@/graphswitch
	@ln -s $(addprefix ../../../,$(wildcard toolkit/*) $(filter-out toolkit,$(SOURCES))) $@/graphswitch

include benchmarks/bench.mk tests/builds.mk
