SHELL := bash
BIN := .venv/bin
C_SOURCES := $(shell find engine_c -type f ! -name Makefile)
JOBS := $(shell getconf _NPROCESSORS_ONLN)
PYTEST = $(BIN)/pytest -q -n $(JOBS) --maxprocesses 4 --dist worksteal

MAKEFLAGS += --no-print-directory

.PHONY: test test-slow lint format sanitize cuda-check gpu-check install

test: .venv/test.group
	$(PYTEST)

test-slow: .venv/test.group .venv/peer.group .venv/outside.group
	$(BIN)/pytest -m slow -v -rP

# $(call build,NAME,OPTIONS) builds the engine in build/NAME, with warnings as errors.
build = $(BIN)/cmake -S . -B build/$(1) -DLUCEBOX_WERROR=ON $(2) >/dev/null && \
	$(BIN)/cmake --build build/$(1) -j $(JOBS)

lint: .venv/lint.group
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck -x lucebox.sh .ci/run docker/*.sh share/host/*.sh
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(call build,strict,-DCMAKE_BUILD_TYPE=Release)

format: .venv/lint.group
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_SOURCES)

# Python is not built with ASan, so its runtime is preloaded, and Python's own leaks are ignored.
WITH_ASAN = ASAN_OPTIONS=detect_leaks=0:hard_rss_limit_mb=6000 \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)"
MODEL_SUITES := tests/checkpoint/test_{logits,families,packed}.py

sanitize: .venv/test.group .venv/lint.group
	$(call build,sanitize,-DLUCEBOX_SANITIZE=ON -DCMAKE_C_FLAGS=-O1)
	$(WITH_ASAN) LUCEBOX_ENGINE_LIBRARY=$(CURDIR)/build/sanitize/liblucebox_engine.so \
		$(PYTEST) --capture=sys tests/engine tests/runtime $(MODEL_SUITES) -k 'not smollm2 and not daemon'

CUDA = $(MAKE) -s -j $(JOBS) -f engine_c/cuda/Makefile
GPU_SUITES := tests/cuda tests/engine/test_{ops,sampling,scoring_ops,same_bits}.py $(MODEL_SUITES) \
	-k 'not smollm2 and not through_the_daemon'
EMULATED = $(WITH_ASAN) LUCEBOX_CUDA_LIBRARY=$(CURDIR)/build/emulated/liblucebox_emulated.so \
	$(PYTEST) --capture=sys

# The emulated GPU 1 is a Turing, which differs only in how it multiplies.
cuda-check: .venv/test.group
	$(CUDA) STRICT=1 library twins OUT=build/cuda ARCHS='75 86 90 120'
	$(CUDA) STRICT=1 emulated OUT=build/emulated
	build/emulated/emulated_twins 0 && build/emulated/emulated_twins 1
	$(EMULATED) --gpu cuda:0 $(GPU_SUITES)
	$(EMULATED) --gpu cuda:1 tests/engine/test_ops.py -k 'long_rows or quantised_caches'

GPU ?= 0
SM = $(shell nvidia-smi -i $(GPU) --query-gpu=compute_cap --format=csv,noheader | tr -d .)

gpu-check: export CUDA_DEVICE_ORDER := PCI_BUS_ID
gpu-check: export LUCEBOX_CUDA_LIBRARY = $(CURDIR)/build/sm_$(SM)/liblucebox_cuda.so
gpu-check: .venv/test.group
	@[[ '$(SM)' =~ ^[0-9]+$$ ]] || { echo 'nvidia-smi shows no GPU $(GPU)' >&2; exit 1; }
	$(CUDA) library twins OUT=build/sm_$(SM) ARCHS=$(SM)
	build/sm_$(SM)/twins $(GPU)
	$(PYTEST) --gpu cuda:$(GPU) $(GPU_SUITES)
	$(BIN)/python benchmarks/gpu.py cuda:$(GPU) $(if $(LAYERS),--layers $(LAYERS))

install:
	@./lucebox.sh --version

.venv/%.group: pyproject.toml | install
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
