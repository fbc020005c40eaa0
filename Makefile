# Each target does its own set-up: python3 (3.11 or later) and make are all that it needs.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt

CPU_TESTS := tests/runtime/backends/cpu_acc
# qemu 7.2 itself aborts when a forked child starts a thread, so that test is left out.
# So are the kernels for x86 alone.
AARCH64_TESTS := tests/aarch64 $(CPU_TESTS)/kernels $(CPU_TESTS)/lowerings/test_operators.py \
	$(CPU_TESTS)/test_stamps.py $(CPU_TESTS)/test_thread_pool.py tests/runtime/execution/test_repeated_call.py \
	-k "(neon or winograd or features or stamps or thread_pool or repeated_call) and not (forked or spills or paired or strassen)"

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-aarch64 torch lint benchmark fuzz install constraints clean

demo: install
	$(BIN)/layertap demo

test: .venv/with-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

# Under qemu-user, so it shows correctness only.
test-aarch64: $(BIN)/uv
	tests/aarch64/install.sh build/aarch64 $(BIN)/uv
	build/aarch64/python -m pytest $(AARCH64_TESTS) $(ARGS)
	build/aarch64/python -m layertap demo --iterations 40 --folder build/aarch64/demo

# For the PyTorch tap's tests. It stands apart, as pip's usual build of it is several GB.
torch: install
	$(INSTALL) pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check torch==2.13.0

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/with-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: .venv/with-test .venv/with-fuzz
	for target in wire scanner commands capture profile tuning onnx tflite; do \
		$(BIN)/python -m tests.fuzz $$target build/fuzz/$$target -max_total_time=600 || exit; \
	done

install: .venv/with-layertap

# Pins the newest version of everything.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group test --group lint --group benchmark --group fuzz pyproject.toml > .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

clean:
	rm -rf .venv build dist *.egg-info

# Debian's python3 can make an environment, but puts no pip into it without python3-venv.
$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "layertap needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv || $(PYTHON) -m venv --clear --without-pip .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv \
		|| $(PYTHON) -m pip --python $(BIN)/python install --quiet uv \
		|| { echo "This Python has no pip: install Debian's python3-venv, or the like."; exit 1; }

.venv/with-layertap: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing layertap into .venv"
	$(INSTALL) --editable .
	@# The repository's root is the package, and mypy must see it under the package's name.
	mkdir -p .venv/view && ln -sfn ../.. .venv/view/layertap
	@touch $@

.venv/with-test .venv/with-lint .venv/with-benchmark .venv/with-fuzz: .venv/with-%: .venv/with-layertap
	$(INSTALL) --group $*
	@touch $@
