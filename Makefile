# Each target does its own set-up. `make test LAB=02` narrows the tests to one lab.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
LAB ?=

.PHONY: start test lint browser demo benchmark

start: $(INSTALLED)
	$(BIN)/compile-course start

test: lint browser
	rm -rf build/solved
	$(BIN)/compile-grader build --solved build/solved
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup \
		--nbval-lax --nbval-current-env --nbval-cell-timeout 300 $(if $(LAB),--lab $(LAB)) \
		tests notebooks/*.ipynb build/solved

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two tests drive Chromium. Playwright fetches its own if the machine has none.
browser: $(INSTALLED)
	$(BIN)/python -c 'from tests.browser import find_chromium; exit(not find_chromium())' \
		|| $(BIN)/playwright install chromium

demo: $(INSTALLED)
	$(BIN)/python -m tests.sample_class demo/submissions
	$(BIN)/compile-grader grade demo/submissions --course demo/course

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.labs
	$(BIN)/python -m benchmarks.small_cnn
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.backend
	$(BIN)/python -m benchmarks.gpu_kernels
	$(BIN)/python -m benchmarks.real_models
	$(BIN)/python -m benchmarks.finder
	$(BIN)/python -m benchmarks.grading

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
