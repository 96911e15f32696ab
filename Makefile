# Each target does its own set-up. `make test LAB=02` narrows the tests to one lab.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
LAB ?=
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup \
	$(if $(LAB),--lab $(LAB))

.PHONY: start quick test lint browser demo benchmark mutants

start: $(INSTALLED)
	$(BIN)/compile-course start

quick: lint
	$(PYTEST) -m 'not slow' tests

test: lint browser
	rm -rf build/solved
	$(BIN)/compile-grader build --solved build/solved
	$(BIN)/python -m tests.run_twice build/solved
	$(PYTEST) --nbval-lax --nbval-current-env --nbval-cell-timeout 300 \
		tests notebooks/*.ipynb build/solved

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Three tests drive Chromium. Playwright fetches its own if the machine has none.
browser: $(INSTALLED)
	$(BIN)/python -c 'from tests.browser import find_chromium; exit(not find_chromium())' \
		|| $(BIN)/playwright install chromium

# The sample class has handed in every lab. This grades the first six.
demo: $(INSTALLED)
	$(BIN)/python -m tests.sample_class demo/submissions
	$(BIN)/compile-grader grade demo/submissions --course demo/course $(addprefix --lab=,1 2 3 4 5 6)

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.labs
	$(BIN)/python -m benchmarks.small_cnn
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.backend
	$(BIN)/python -m benchmarks.gpu_kernels
	$(BIN)/python -m benchmarks.real_models
	$(BIN)/python -m benchmarks.finder
	$(BIN)/python -m benchmarks.grading
	$(BIN)/python -m benchmarks.export

# Drops each condition of the reference answers in turn, and lists those that no case needs.
mutants: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.mutants $(LAB)

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
