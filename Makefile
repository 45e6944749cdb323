PYTHON ?= python3
WERROR ?= $(if $(CI),ON,OFF)
BIN := .venv/bin
C_SOURCES := $(shell find backends include tests/threads.c -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
# Without isolation the build tools keep their paths, so a change recompiles only what it touches.
INSTALL := $(BIN)/pip install -q --disable-pip-version-check
BUILD := --no-build-isolation -Cbuild-dir=build/editable -Ccmake.define.ADAPTER_WERROR=$(WERROR)
# Each core has a worker of its own, from which the oracles' spinning threads would take time.
ONE_THREAD := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1

.PHONY: run test lint format test-packaging test-avx512 test-sanitizers test-arm test-cuda benchmark clean

run: .venv/has-demo
	$(BIN)/python examples/photograph.py

test: .venv/has-dev $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),.venv/has-cuda)
	$(ONE_THREAD) $(BIN)/pytest -q -n auto --maxprocesses 4 --timeout 240

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: .venv/has-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_SOURCES)

test-packaging: .venv/has-dev
	$(BIN)/pytest -q -n 2 -m packaging

test-avx512: .venv/has-dev
	rm -rf build/wheel
	$(BIN)/pip wheel -q --disable-pip-version-check --no-deps -w build/wheel $(BUILD) .
	tools/test-avx512 build/wheel/*.whl

test-sanitizers: .venv/has-dev
	tools/test-build sanitizers

test-arm: .venv/has-tools
	tools/test-build arm

test-cuda: .venv/has-dev
	tools/test-cuda

benchmark: .venv/has-benchmark build/onednn
	LD_LIBRARY_PATH=$(CURDIR)/build/onednn/lib OPENBLAS_NUM_THREADS=1 $(BIN)/python benchmarks/run.py $(SUITES)

build/onednn:
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge 'onednn=3.*=omp*'

# Built with profile-guided optimisation, so it runs the tests up to half as fast again as one that is not.
build/python:
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge python=3.11 >/dev/null

clean:
	rm -rf .venv build dist

.venv/has-tools:
	$(PYTHON) -m venv .venv
	$(INSTALL) 'scikit-build-core>=0.11' cmake ninja
	touch $@

.venv/has-demo .venv/has-dev .venv/has-cuda .venv/has-benchmark: .venv/has-%: .venv/has-tools pyproject.toml CMakeLists.txt $(C_SOURCES)
	@echo 'Installing the $* dependencies and compiling the kernels; the first time takes a few minutes.'
	$(INSTALL) $(BUILD) -e '.[$*]'
	touch $@
