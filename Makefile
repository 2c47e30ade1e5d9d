# make demo      run a model with and without the delegate (MODEL=file.tflite names your own)
# make test      the quick tests: a case or so of each, on LiteRT and this machine's best tier
# make test-all  those and all other tests on LiteRT; then, up to Python 3.11, on tflite-runtime 2.14;
#                and a few on the oldest Python, Numba and runtimes, given a python3.10
# make test-arm  the kernel tests under QEMU on the three Arm tiers (Debian 12; -j runs them together)
# make lint      ruff and mypy
# make bench     the benchmarks, and a report in build/bench/
# make bench-arm a simulated board beside the peers (BOARD, THREADS, MODEL; ARGS=--layers for each step)
# make sweep     single operators of random shapes beside XNNPACK; it lists the losses
# make sweep-arm the same on a simulated board (BOARD)
# make docs      regenerate docs/operators.md, and docs/speed.svg from the README's table
#
# TFLITE_ACCEL_TEST_MODELS names a folder of real models for the tests and `bench`.
# TFLITE_ACCEL_TEST_ALL=1 runs every case on every tier; otherwise the tiers share them out.
# ARGS goes to pytest, or to the target's script in bench/. `.venv/bin/pytest FILE` runs a whole file.

PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BOARD ?= pi5
THREADS ?= 4
LITERT := .venv
TFLITE := .venv-tflite-runtime
OLDEST := .venv-oldest
HAS_TFLITE := $(shell $(PYTHON) -c "import sys; print('yes' * (sys.version_info < (3, 12)))")

export TFLITE_ACCEL_CACHE_DIR ?= $(CURDIR)/build/kernels
# Hundreds of tests start a Python, which would compile the package's source each time.
unexport PYTHONDONTWRITEBYTECODE

CPU_neon := cortex-a72
CPU_dotprod := cortex-a76
CPU_i8mm := max
ARM_TESTS := test-neon test-dotprod test-i8mm
# Files that are marked `native` as a whole are not even imported under emulation, to save time.
NATIVE_FILES = $(shell grep -rlE '^pytestmark = .*mark\.native' --include='test_*.py' tests)
# These test nothing of a runtime's own, and start many processes. They are prerequisites of
# the target that ignores them, so that a stale name is an error.
LITERT_ONLY := $(addprefix tests/,accel/cache/test_cache.py accel/delegate/test_confinement.py \
	accel/cli/test_cli_check.py accel/cli/test_cli_smallest.py accel/cli/test_cli_ultralytics.py \
	accel/hosts/test_summary.py \
	accel/jit/test_helpers.py ops/codegen/test_assembly.py ops/codegen/test_objects.py \
	ops/compute/gemm/test_amx.py ops/compute/test_guard_pages.py)
# An order-only prerequisite: under `make -j test-all`, a run waits for the one that fills its cache.
after = $(if $(filter test-all,$(MAKECMDGOALS)),$1)

.PHONY: demo test test-all test-rest test-tflite-runtime test-oldest test-arm $(ARM_TESTS) \
	lint bench bench-arm sweep sweep-arm docs tree clean

demo: $(LITERT)/installed
	@$(LITERT)/bin/python bench/demo.py $(if $(MODEL),"$(MODEL)")

$(LITERT)/installed: EXTRAS := test,lint
$(TFLITE)/installed: EXTRAS := test,tflite-runtime
$(OLDEST)/installed: override PYTHON := $(OLDEST_PYTHON)
$(OLDEST)/installed: EXTRAS := test
$(OLDEST)/installed: PINS := numba==0.63.1 tflite-runtime==2.13.0 "numpy<2"
$(LITERT)/installed $(TFLITE)/installed $(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]" $(PINS)
	@$(@D)/bin/python -m compileall -qq accel graph ops # as pip does, unless it installs in place
	@touch $@

# A real application: the last openWakeWord whose wheel has its models. It has a folder of its own,
# since Numba would load its SciPy in every other test.
$(TFLITE)/application/installed: $(TFLITE)/installed
	@rm -rf $(@D)
	$(TFLITE)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--target $(@D) openwakeword==0.5.1 "numpy<2"
	@touch $@

# The oldest LiteRT has a folder of its own, since most tests need a later one as their oracle.
$(OLDEST)/litert/installed: $(OLDEST)/installed
	@rm -rf $(@D)
	$(OLDEST)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps \
		--target $(@D) ai-edge-litert==1.2.0
	@touch $@

# Home Assistant's wake words, whose wheels have TensorFlow Lite's C library.
$(LITERT)/wake-words/installed: $(LITERT)/installed
	@rm -rf $(@D)
	$(LITERT)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps \
		--target $(@D) pyopen-wakeword==1.1.0 pymicro-wakeword==2.5.0 pymicro-features==2.0.2
	@touch $@

test: $(LITERT)/wake-words/installed
	$(LITERT)/bin/python -m pytest -q -n auto --part=quick $(ARGS)

test-all: test test-rest test-tflite-runtime test-oldest

test-rest: $(LITERT)/wake-words/installed | $(call after,test)
	$(LITERT)/bin/python -m pytest -q -n auto --part=rest $(ARGS)

ifeq ($(HAS_TFLITE),yes)
test-tflite-runtime: $(TFLITE)/application/installed $(LITERT_ONLY) | $(call after,test-rest)
	TFLITE_ACCEL_TEST_RUNTIME=tflite_runtime $(TFLITE)/bin/python -m pytest -q -n auto \
		$(LITERT_ONLY:%=--ignore=%) $(ARGS)
else
test-tflite-runtime:
	@echo "Not tested on tflite-runtime, which has no wheel for Python 3.12 or later," \
		"nor on openWakeWord, which needs it."
endif

ifeq ($(shell $(OLDEST_PYTHON) -c "print('yes')" 2>/dev/null),yes)
test-oldest: $(OLDEST)/litert/installed
	PYTHONPATH=$(CURDIR)/$(<D) $(OLDEST)/bin/python -m pytest -q tests/accel/hosts/test_install.py \
		tests/accel/cli/test_cli_bench.py::test_each_generated_model_passes_its_check $(ARGS)
	TFLITE_ACCEL_TEST_RUNTIME=tflite_runtime $(OLDEST)/bin/python -m pytest -q \
		tests/accel/tflite/test_parameters.py tests/whole_models/test_mobilenets.py \
		tests/ops/builtins/test_matmul.py::test_one_row_of_an_odd_width \
		-k "not portable and not dies" $(ARGS)
else
test-oldest:
	@echo "Not tested on the oldest versions, which need Python 3.10 as OLDEST_PYTHON."
endif

# The package as it is laid out once installed, for mypy and the emulated Python.
tree:
	@rm -rf build/tree && mkdir -p build/tree
	@cp -R accel build/tree/tflite_accel && cp -R graph ops build/tree/tflite_accel
	@$(PYTHON) -m compileall -qq build/tree

test-arm: $(ARM_TESTS)

$(ARM_TESTS): test-%: $(LITERT)/installed tree
	ARM_CPU=$(CPU_$*) TFLITE_ACCEL_ISA=$* PYTHONPATH="$(CURDIR)/build/tree" \
	TFLITE_ACCEL_TEST_COMPILER="$(abspath $(LITERT))/bin/python" \
	tools/arm-python -m pytest -q -p no:cacheprovider -m "not native" \
		$(NATIVE_FILES:%=--ignore=%) $(ARGS)

lint: $(LITERT)/installed tree
	$(LITERT)/bin/ruff check
	$(LITERT)/bin/ruff format --check
	cd build/tree && ../../$(LITERT)/bin/mypy --config-file ../../pyproject.toml \
		--cache-dir ../mypy -p tflite_accel

bench: $(LITERT)/installed $(if $(HAS_TFLITE),$(TFLITE)/installed)
	@rm -rf build/bench && mkdir -p build/bench
	$(LITERT)/bin/python -m pytest -q bench --benchmark-quiet \
		--benchmark-json build/bench/litert.json $(ARGS)
ifeq ($(HAS_TFLITE),yes)
	TFLITE_ACCEL_TEST_RUNTIME=tflite_runtime $(TFLITE)/bin/python -m pytest -q bench \
		--benchmark-quiet --benchmark-json build/bench/tflite-runtime.json $(ARGS)
endif
	$(LITERT)/bin/python bench/report.py build/bench

bench-arm: $(LITERT)/installed tree $(if $(findstring --ncnn,$(ARGS)),build/ncnn)
	PYTHONPATH="$(CURDIR)/build/tree:$(CURDIR)/build/ncnn" \
	TFLITE_ACCEL_TEST_COMPILER="$(abspath $(LITERT))/bin/python" \
	tools/arm-board $(BOARD) bench/arm_board.py --threads $(THREADS) $(if $(MODEL),"$(MODEL)") $(ARGS)

sweep: $(LITERT)/installed
	$(LITERT)/bin/python bench/sweep.py $(ARGS)

sweep-arm: $(LITERT)/installed tree
	PYTHONPATH="$(CURDIR)/build/tree" TFLITE_ACCEL_TEST_COMPILER="$(abspath $(LITERT))/bin/python" \
	tools/arm-board $(BOARD) bench/sweep.py $(ARGS)

build/ncnn: | $(LITERT)/installed
	$(LITERT)/bin/python -m pip install --quiet --no-deps --only-binary :all: --python-version 3.11 \
		$(addprefix --platform=manylinux,2014_aarch64 _2_24_aarch64 _2_27_aarch64 _2_28_aarch64) \
		--target $@ ncnn

docs: $(LITERT)/installed
	$(LITERT)/bin/python tools/operator_table.py > docs/operators.md
	$(LITERT)/bin/python bench/readme_chart.py

clean:
	rm -rf build $(LITERT) $(TFLITE) $(OLDEST) *.egg-info
