SHELL := bash
BIN := .venv/bin
C_SOURCES := $(shell find engine_c -type f ! -name Makefile)
JOBS := $(shell getconf _NPROCESSORS_ONLN)

MAKEFLAGS += --no-print-directory

.PHONY: test test-slow lint format sanitize install

test: .venv/test.group
	$(BIN)/pytest -q

test-slow: .venv/test.group .venv/peer.group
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
sanitize: .venv/test.group .venv/lint.group
	$(call build,sanitize,-DLUCEBOX_SANITIZE=ON -DCMAKE_C_FLAGS=-O1)
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
	ASAN_OPTIONS=detect_leaks=0:hard_rss_limit_mb=6000 LUCEBOX_ENGINE_LIBRARY=$(CURDIR)/build/sanitize/liblucebox_engine.so \
	$(BIN)/pytest -q --capture=sys tests/engine tests/runtime tests/checkpoint/test_{logits,families,packed}.py \
		-k 'not smollm2 and not daemon'

install:
	@./lucebox.sh --version

.venv/%.group: pyproject.toml | install
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
