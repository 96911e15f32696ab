# Each target does its own set-up. `make test LAB=02` narrows the tests, or the site, to one lab.
# `make start PYTHON=python3.12 TORCH=cuda EXTRA=kernels` chooses what is installed.
INSTALL := $(or $(PYTHON),python3) install.py $(if $(PYTHON),--python $(PYTHON)) \
	$(if $(TORCH),--torch $(TORCH)) $(addprefix --extra ,$(EXTRA))
BIN := .venv/bin
INSTALLED := install
LAB ?=
# The tests keep every core busy, and start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup $(if $(LAB),--lab $(LAB))

.PHONY: start install quick test solved lint browser demo site pins benchmark mutants

start:
	$(INSTALL) --start

# With all that an instructor or a contributor needs.
install:
	$(INSTALL) --extra dev

quick: lint
	$(PYTEST) -m 'not slow' tests

test: $(INSTALLED)
	$(MAKE) --jobs 2 lint browser solved INSTALLED=
	$(PYTEST) --nbval-lax --nbval-current-env --nbval-cell-timeout 300 \
		tests notebooks/*.ipynb build/solved

solved: $(INSTALLED)
	rm -rf build/solved
	$(BIN)/compile-grader build --solved build/solved
	$(BIN)/python -m tests.support.run_twice build/solved

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Some tests drive Chromium. Playwright fetches its own if the machine has none.
browser: $(INSTALLED)
	$(BIN)/python -c 'from tests.support.browser import find_chromium; exit(not find_chromium())' \
		|| $(BIN)/playwright install chromium

# The sample class has handed in every lab. This grades the first six. Marks with a written
# answer are held until it is marked.
demo: $(INSTALLED)
	$(BIN)/python -m tests.support.sample_class demo
	$(BIN)/compile-grader grade demo/submissions --course demo/course --roster demo/roster.csv \
		$(addprefix --lab=,1 2 3 4 5 6)

# Runs every solved lab, and writes the static site to build/site.
site: $(INSTALLED)
	$(BIN)/python -m website build/site $(addprefix --repository=,$(REPOSITORY)) $(addprefix --lab=,$(LAB))

# Resolves the pins to wheels for each system, on the oldest and the newest Python. It needs uv.
SYSTEMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin x86_64-pc-windows-msvc
pins:
	for python in 3.11.0 3.14; do for system in $(SYSTEMS); do \
		MACOSX_DEPLOYMENT_TARGET=14.0 uv pip compile pyproject.toml --all-extras --only-binary :all: \
			--constraint constraints.txt --python-version $$python --python-platform $$system \
			--quiet >/dev/null || exit 1; \
	done; done

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.labs
	$(BIN)/python -m benchmarks.small_cnn
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.backend
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.editing
	$(BIN)/python -m benchmarks.loop_codegen
	$(BIN)/python -m benchmarks.assembled
	$(BIN)/python -m benchmarks.gpu_kernels
	$(BIN)/python -m benchmarks.real_models
	$(BIN)/python -m benchmarks.finder
	$(BIN)/python -m benchmarks.grading
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.exam

# Drops each condition of the reference answers in turn, and lists those that no case needs.
mutants: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.mutants $(LAB)
