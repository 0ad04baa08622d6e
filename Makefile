SHELL := bash
BIN := .venv/bin
C_SOURCES := $(shell find engine_c -type f ! -name Makefile ! -name nvcc.flags) benchmarks/*.c
JOBS := $(shell getconf _NPROCESSORS_ONLN)
PYTEST = $(BIN)/pytest -q -n $(JOBS) --maxprocesses 4 --dist worksteal

MAKEFLAGS += --no-print-directory

.PHONY: test test-slow lint format sanitize cuda-build cuda-check gpu-kit gpu-check install

test: .venv/test.group
	$(PYTEST)

test-slow: .venv/test.group .venv/peer.group .venv/outside.group
	$(BIN)/pytest -m slow -v -rP

lint: .venv/lint.group
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks/*.py
	$(BIN)/lint-imports
	$(BIN)/shellcheck -x lucebox.sh .ci/run docker/*.sh deploy/*.sh share/host/*.sh
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: .venv/lint.group
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_SOURCES)

# Python is not built with ASan, so its runtime is preloaded, and Python's own leaks are ignored.
WITH_ASAN = ASAN_OPTIONS=detect_leaks=0:hard_rss_limit_mb=6000 \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)"
SANITIZED := tests/{engine,runtime} tests/loader/test_{closing,plan}.py \
	tests/checkpoint/test_{logits,families,packed}.py
# These only repeat, on more models or kernel sets, what other tests run. Each drafter runs on two
# families, which between them have recurrent states, windows and experts.
# They also reach all the C that the tests of the caches do.
UNSANITIZED := smollm2 or daemon or each_format or test_weight_types \
	or test_prefix_cache or test_disk_cache or test_fair_share \
	or test_batch_mates or test_safetensors_on_every_kernel_set \
	or (test_every_drafter and not (qwen35moe or gemma4moe)) \
	or (portable and (test_same_bits or scattered_pages)) \
	or (test_same_bits and (qwen2 or qwen3next or granitemoe or smollm3))

# AVX-VNNI is left out, since the two sets beside it have all of its code but two instructions.
SANITIZE_OPTIONS := -DLUCEBOX_WERROR=ON -DLUCEBOX_SANITIZE=ON -DCMAKE_C_FLAGS=-O1 -DASSEMBLES_AVXVNNI=0

sanitize: .venv/test.group .venv/lint.group
	$(BIN)/cmake -S . -B build/sanitize $(SANITIZE_OPTIONS) >/dev/null
	$(BIN)/cmake --build build/sanitize -j $(JOBS)
	$(WITH_ASAN) LUCEBOX_ENGINE_LIBRARY=$(CURDIR)/build/sanitize/liblucebox_engine.so \
		$(PYTEST) --capture=sys $(SANITIZED) -k 'not ($(UNSANITIZED))'

CUDA = $(MAKE) -s -j $(JOBS) -f engine_c/cuda/Makefile
EMULATED = $(WITH_ASAN) LUCEBOX_CUDA_LIBRARY=$(CURDIR)/build/emulated/liblucebox_emulated.so \
	$(PYTEST) --capture=sys

# These reach no kernel that the other suites do not. `make gpu-check` runs them all the same.
UNEMULATED := --deselect tests/checkpoint/test_packed.py \
	$(addprefix --deselect tests/checkpoint/,test_logits.py::test_quantising_at_load \
		test_families.py::test_the_attention_factor test_families.py::test_shards)

cuda-build:
	$(CUDA) STRICT=1 library twins ceilings OUT=build/cuda ARCHS=86
	$(CUDA) STRICT=1 emulated OUT=build/emulated

# A Turing differs from all later GPUs in how it multiplies. The emulated GPU 1 is one.
cuda-check: cuda-build .venv/test.group
	build/emulated/emulated_twins 0 && build/emulated/emulated_twins 1
	$(EMULATED) --gpu cuda:0 @tests/cuda/suites.txt $(UNEMULATED)
	$(EMULATED) --gpu cuda:1 tests/engine/test_{ops,matmul}.py -k 'long_rows or quantised_caches'

# These two need no .venv. PYTHON is a version such as 3.12; see docs/gpu-check.md.
PYTHON :=
option = $(if $($(1)),--$(2) '$($(1))')

gpu-kit:
	@python3 -m gpu_check.kit $(PYTHON)

gpu-check:
	@python$(or $(PYTHON),3) -m gpu_check $(call option,GPU,gpu) $(call option,STAGES,stages) \
		$(call option,LAYERS,layers) $(call option,LIMIT,limit) $(call option,REPORT,report)

install:
	@./lucebox.sh --version

.venv/%.group: pyproject.toml | install
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
