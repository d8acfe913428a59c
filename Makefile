# CMake builds and scripts/ does the rest. Every target but gpu-check installs what it lacks.
MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = Why is the sky blue? Answer in two sentences.
PREFIX = /usr/local
PACKAGES = build/packages
AREA =

# These reach the program as they were typed, with nothing expanded by make or the shell.
override export MODEL := $(value MODEL)
override export PROMPT := $(value PROMPT)
override export PREFIX := $(value PREFIX)
override export AREA := $(value AREA)

.PHONY: all run install package test fuzz lint format gpu-check clean
.NOTPARALLEL:

all:
	@scripts/install-packages.sh build
	@scripts/build.sh build

run: all
	@scripts/install-packages.sh python
	@python3 scripts/fetch_cuda_wheels.py build/millrace
	build/millrace run --max-tokens 256 "$$MODEL" "$$PROMPT"

install: all
	cmake --install build --strip --prefix "$$PREFIX"
	@chown --reference=build build/install_manifest.txt 2>/dev/null || true
	@if [ -z "$$DESTDIR" ] && [ "$$(id -u)" = 0 ]; then /sbin/ldconfig || true; fi

package: all
	@scripts/install-packages.sh package
	cpack --config build/CPackConfig.cmake -B "$(PACKAGES)"

test:
	@scripts/install-packages.sh build python package test
	@scripts/test.sh "$$AREA"

fuzz:
	@scripts/install-packages.sh build python test
	@scripts/install-venv.sh
	@scripts/fuzz.sh -max_total_time=600
	@scripts/build.sh build -DMILLRACE_TESTS=ON
	MILLRACE_TEST_EXHAUSTIVE=1 .venv/bin/python -m pytest -q -n auto tests/faults/test_faults.py

lint:
	@scripts/install-packages.sh build python test
	@scripts/install-venv.sh
	@scripts/lint.sh

format:
	@scripts/install-packages.sh python
	@scripts/install-venv.sh
	@scripts/lint.sh --format

gpu-check:
	@scripts/gpu-check.sh

clean:
	rm -rf build build-*/ .mypy_cache .pytest_cache .ruff_cache
