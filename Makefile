# The commands of docs/development.md. Each installs what it needs, through apt and into .venv.
.PHONY: help demo benchmark test test-gpu test-models test-threads test-neon fuzz format clean
help:
	@echo "make demo          run, check and time a fused layer on the best device"
	@echo "make benchmark     time fusemm beside cuBLAS or MKL, and torch.compile"
	@echo "make test          run the tests and linters"
	@echo "make test-gpu      run the tests that need an NVIDIA GPU"
	@echo "make test-models   run pretrained models and a training run through PyTorch"
	@echo "make test-threads  test the caches under ThreadSanitizer"
	@echo "make test-neon     test the ARM kernels under emulation"
	@echo "make fuzz          fuzz the text form and the file readers, each for FUZZ_SECONDS"
	@echo "make format        format all sources in place"
	@echo "make clean         remove the builds and .venv"

PYTHON ?= /usr/bin/python3
FUZZ_SECONDS ?= 60
JOBS ?= $(shell nproc)

BUILD_PACKAGES := ca-certificates ccache cmake g++ git libcli11-dev libdlpack-dev libfmt-dev libgmock-dev \
                  libgtest-dev libxsimd-dev libxxhash-dev ninja-build nlohmann-json3-dev python3-dev python3-venv
LINT_PACKAGES := 'clang-format-14|clang-format' clang-tidy libomp-dev
# Versions of clang-format disagree, and the sources follow 14.
CLANG_FORMAT = $(shell command -v clang-format-14 || echo clang-format)
CXX_FILES = $(shell find $(wildcard cli examples include python src tests tools) -regex '.*\.\([ch]\|[ch]pp\|cuh\)')

BIN := .venv/bin
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
WITH_FUSEMM := PYTHONPATH="$(CURDIR)/build/release/python"
CTEST := ctest --output-on-failure --no-tests=error --test-dir

# With paths relative to the checkout, and one name for the compiler, the wheels reuse what build/release compiled.
ifeq ($(origin CXX),default)
export CXX := c++
endif
export CCACHE_BASEDIR := $(CURDIR)
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CMAKE_GENERATOR := Ninja
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

TOOLKIT := $(wildcard /usr/local/cuda/lib64/libnvrtc.so*)$(shell /sbin/ldconfig -p | grep 'libnvrtc\.so')
ifeq ($(FUSEMM_NVRTC)$(TOOLKIT),)
NVRTC := .venv/nvrtc/nvidia/cu13/lib/libnvrtc.so.13
export FUSEMM_NVRTC := $(CURDIR)/$(NVRTC)
endif

# The newest NVRTC that needs our workarounds. PyTorch's cu128 wheels bring it.
OLD_NVRTC := .venv/old-nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
WITH_OLD_NVRTC := FUSEMM_NVRTC="$(CURDIR)/$(OLD_NVRTC)"

# Set-up

.PHONY: build-packages lint-packages
build-packages:
	@tools/apt-install $(BUILD_PACKAGES)

lint-packages: build-packages
	@tools/apt-install $(LINT_PACKAGES)

# PyTorch is a download of several gigabytes, so an interpreter that has it shares it.
HAS_TORCH := -c 'import torch; assert torch.__version__ >= "2.11"' 2>/dev/null

.venv/tools: pyproject.toml | build-packages
	$(PYTHON) -m venv $$($(PYTHON) $(HAS_TORCH) && echo --system-site-packages) .venv
	$(BIN)/python -m pip install --quiet uv
	$(UV_INSTALL) --group build --group test --group lint
	@touch $@

.venv/torch: | .venv/tools
	$(BIN)/python $(HAS_TORCH) || $(UV_INSTALL) $(addprefix --index=,$(TORCH_INDEX)) torch
	@touch $@

.venv/nvrtc/%: | .venv/tools
	$(UV_INSTALL) --target .venv/nvrtc 'nvidia-cuda-nvrtc==13.0.*'

$(OLD_NVRTC): | .venv/tools
	$(UV_INSTALL) --target .venv/old-nvrtc 'nvidia-cuda-nvrtc-cu12==12.8.*'

# Builds

CONFIGURE = cmake -S . -B $(@D) --log-level=WARNING -DFUSEMM_TESTS=ON
SANITIZED = -DFUSEMM_SANITIZE=$(1) -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(2) -g1 -D_GLIBCXX_ASSERTIONS"
MEMORY_CHECKS := address,undefined,float-cast-overflow

build/release/build.ninja: .venv/tools
	$(CONFIGURE) -DFUSEMM_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"

# Optimising this build would take longer than it saves. Warnings are errors only here, so that a newer
# compiler cannot break the demo.
build/sanitize/build.ninja: | build-packages
	$(CONFIGURE) $(call SANITIZED,$(MEMORY_CHECKS),-O0) -DFUSEMM_WERROR=ON -DFUSEMM_CLI=OFF

build/threads/build.ninja: | build-packages
	$(CONFIGURE) $(call SANITIZED,thread,-O0)

build/fuzz/build.ninja: | build-packages
	@tools/apt-install clang libclang-rt-dev libomp-dev
	$(CONFIGURE) $(call SANITIZED,$(MEMORY_CHECKS),-O1) -DFUSEMM_FUZZ=ON -DCMAKE_CXX_COMPILER=clang++

.PHONY: configured package release
# Once, before the stages that share this build start on it.
configured: build/release/build.ninja
	@cmake --build build/release --target build.ninja

package: configured $(NVRTC)
	cmake --build build/release --target fusemm_python fusemm_cli

release: package
	cmake --build build/release

# Commands

demo: package .venv/torch
	$(WITH_FUSEMM) $(BIN)/python examples/demo.py

benchmark: package .venv/torch
	$(UV_INSTALL) --group benchmark
	$(WITH_FUSEMM) $(BIN)/python benchmarks/products.py --json build/benchmark.json
	$(WITH_FUSEMM) $(BIN)/python benchmarks/chart.py build/benchmark.json build/benchmark.svg

STAGES := test-python test-sanitize lint-cpp test-cpp test-old-nvrtc test-project lint-format lint-python
.PHONY: $(STAGES)

# The stages share the cores, so idle OpenMP threads must sleep.
test: lint-packages .venv/tools
	@OMP_WAIT_POLICY=passive $(MAKE) --no-print-directory --keep-going --jobs=3 --output-sync=target $(STAGES)
	@echo "All tests and linters passed."

test-cpp: release
	$(CTEST) build/release

# The tests skip where they cannot load NVRTC, so the command shows first that they can. The workarounds are
# for wgmma and for chips newer than it.
test-old-nvrtc: release $(OLD_NVRTC)
	$(WITH_OLD_NVRTC) build/release/bin/fusemm info | grep 'NVRTC.* 12\.8'
	$(WITH_OLD_NVRTC) build/release/tests/cpp/gpu/gpu_test --gtest_brief=1 \
	  --gtest_filter='-*/Ampere*:*/SmallAmpere*:*/Ada*:*/Turing*:*/Simt*:*/Gemv*:*/Mma*:*/Long*'

# The two longest searches run the same code as the others, and test-cpp has them.
test-sanitize: export GTEST_FILTER := -RandomLayers.MatchTheOracleUnderEvery*:RandomGraphs.LongOnes*
test-sanitize: build/sanitize/build.ninja $(NVRTC)
	cmake --build build/sanitize
	UBSAN_OPTIONS=print_stacktrace=1 $(CTEST) build/sanitize

test-python: package .venv/torch
	$(WITH_FUSEMM) $(BIN)/pytest -q tests/python

test-project: release .venv/torch
	$(BIN)/pytest -q tests/project

lint-cpp: configured lint-packages
	$(BIN)/python tools/tidy.py build/release --jobs $(JOBS)

lint-format: .venv/tools lint-packages
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check

lint-python: .venv/tools
	$(BIN)/ruff check
	$(BIN)/mypy

test-gpu:
	@nvidia-smi --list-gpus || { echo "make test-gpu needs an NVIDIA GPU and its driver." >&2; exit 1; }
	@$(MAKE) --no-print-directory test-cpp .venv/torch
	$(WITH_FUSEMM) $(BIN)/pytest -q tests/python tests/project/test_engine.py -m gpu

test-models: package .venv/torch
	$(UV_INSTALL) --group models
	$(WITH_FUSEMM) $(BIN)/pytest -q tests/models

# OpenMP's own synchronisation is hidden from ThreadSanitizer, so kernels run on the calling thread.
test-threads: build/threads/build.ninja
	cmake --build build/threads --target api_test tune_test
	OMP_NUM_THREADS=1 $(CTEST) build/threads --tests-regex '^(api|tune)_test'

test-neon: build-packages
	@tools/apt-install g++-aarch64-linux-gnu googletest qemu-user
	tests/cpp/cpu/neon.sh

fuzz: fuzz-text fuzz-files

fuzz-%: build/fuzz/build.ninja
	cmake --build build/fuzz --target $*_fuzzer
	@mkdir -p build/fuzz/corpus/$*
	build/fuzz/tests/fuzz/$*_fuzzer build/fuzz/corpus/$* tests/fuzz/$* -artifact_prefix=build/fuzz/ \
	  -max_len=400 -timeout=20 -max_total_time=$(FUZZ_SECONDS)

format: .venv/tools lint-packages
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	$(BIN)/ruff format

clean:
	rm -rf .venv build dist
