# The tests on other builds of the kernels, and on other versions of the libraries. The Makefile includes this.
.PHONY: sanitize clang arm oldest

CLANG ?= clang++-16
SETS ?= $(shell $(BIN)/python -c 'from graphswitch.eager import cpu; print(*cpu.INSTRUCTION_SETS, sep=";")')
KERNEL_TESTS := tests/eager/test_kernels.py tests/eager/test_cpu.py tests/eager/test_team.py \
  tests/core/test_exactness.py tests/models/test_lossless.py
SANITIZED_TESTS := $(KERNEL_TESTS) tests/eager/test_tuning.py tests/ops/test_registry.py tests/ops/test_layouts.py \
  tests/graphs/test_traces.py tests/switch/swapped/test_heavy_ops.py

# Each build stays in a folder named for its target, and tests/long/other_build.py loads it from there.
define build_kernels
$(TOOLS) cmake -S . -B build/$@ -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(abspath $(BIN))/python \
  -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)" $1
$(TOOLS) cmake --build build/$@ --parallel $(JOBS)
endef
OTHER_BUILD = KERNELS=build/$@ PYTHONPATH=tests/long PYTEST_PLUGINS=other_build OMP_NUM_THREADS=1

# Python is not instrumented, so the runtime is preloaded, with the C++ library whose exceptions it intercepts.
sanitize: $(INSTALLED)
	$(call build_kernels,-DSANITIZE=ON -DCMAKE_BUILD_TYPE=None -DINSTRUCTION_SETS="$(SETS)")
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 $(OTHER_BUILD) \
	$(BIN)/python -m pytest --capture=sys --exitfirst -k 'not (fifth or compiled or 50_seeds)' $(SANITIZED_TESTS) $(ARGS)

clang: $(INSTALLED)
	$(call build_kernels,-DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_BUILD_TYPE=Release -DINSTRUCTION_SETS="$(SETS)")
	$(OTHER_BUILD) $(PYTEST) -m 'not long' -k 'not (compiled or graph)' $(KERNEL_TESTS) $(ARGS)

# An emulated Python cannot start another, so the tests that do are left out, as is one that needs torch 2.11.
# Neoverse N1 has the dot product.
arm: $(INSTALLED) build/view build/arm_python/installed
	$(call build_kernels,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_BUILD_TYPE=Release \
	  -DPython_INCLUDE_DIR="$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')")
	$(OTHER_BUILD) PYTHONPATH=tests/long:build/view:build/arm_python/packages \
	qemu-aarch64 -cpu neoverse-n1 -L build/arm_python build/arm_python/usr/bin/python3 -m pytest -m 'not long' \
	  -k 'not (compiled or graph or spins or user_s_kernel or openmp or nothing_to_pack)' $(KERNEL_TESTS) $(ARGS)

# torch 2.10 is the last whose Arm wheel does not need gigabytes of CUDA libraries. It has all that the kernels need.
build/arm_python/installed: | $(INSTALLED)
	rm -rf $(@D) && mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm $(@D)
	$(PIP) uv
	sed 's/^torch==.*/torch==2.10.0/' constraints.txt | $(BIN)/uv pip install --quiet --target $(@D)/packages \
	  --python $(BIN)/python --python-platform aarch64-manylinux_2_36 --compile-bytecode --override - \
	  --requirement pyproject.toml --extra testing pytest
	@touch $@

# The floors in pyproject.toml.
oldest: wheel
	$(PYTHON) -m venv build/oldest
	build/oldest/bin/pip uninstall --quiet --yes graphswitch
	build/oldest/bin/pip install --quiet "$$(echo dist/*.whl)[dev]" \
	  $$(grep -oE '"(torch|transformers)>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/')
	$(subst $(BIN),build/oldest/bin,$(PYTEST)) -m 'not long' $(ARGS)
