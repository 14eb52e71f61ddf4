PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# One more than the cores, since some tests mostly wait for a server.
TESTERS = $(shell $(BIN)/python -c "import os; print(os.process_cpu_count() + 1)")

.PHONY: demo test quick lint bench

demo: .venv/product
	$(BIN)/medianrl reproduce --env CartPole-v1 --seeds 3

# Idle threads of BLAS and PyTorch would spin, on the cores that other tests need.
test: export OPENBLAS_THREAD_TIMEOUT = 4
test: export OMP_WAIT_POLICY = passive
# The tests start hundreds of processes, which would each compile the source again where PYTHONDONTWRITEBYTECODE is set.
test: .venv/dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses $(TESTERS) --dist loadgroup

quick: .venv/dev
	$(BIN)/python -m pytest --numprocesses logical -m "not slow"

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The peers are no dependencies of medianrl, so they are installed apart from it. PARTS picks some of the timings.
bench: .venv/dev .venv-jax/ready .venv-rejax/ready .venv-peers/ready
	PYTHONPATH="$(CURDIR)/.venv-peers" $(BIN)/python benchmarks/speed.py $(PARTS) --peer-python $(BIN:.venv/%=.venv-jax/%)/python \
		--rejax-python $(BIN:.venv/%=.venv-rejax/%)/python

.venv/product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@echo > $@

.venv/dev: .venv/product
	$(INSTALL) --editable ".[dev]"
	@echo > $@

.venv-jax/ready: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-jax
	$(BIN:.venv/%=.venv-jax/%)/python -m pip install --quiet --requirement $<
	@echo > $@

.venv-rejax/ready: benchmarks/requirements-rejax.txt
	$(PYTHON) -m venv .venv-rejax
	$(BIN:.venv/%=.venv-rejax/%)/python -m pip install --quiet --requirement $<
	$(BIN:.venv/%=.venv-rejax/%)/python -m pip install --quiet --no-deps gymnax==0.0.9
	@echo > $@

# hdmedians is compiled here, against the installed NumPy.
.venv-peers/ready: .venv/dev
	$(INSTALL) "gymnasium[box2d]"
	$(INSTALL) --no-deps --upgrade --target .venv-peers byzfl==0.0.11 cython==3.3.2 setuptools==84.2.1
	PYTHONPATH="$(CURDIR)/.venv-peers" $(INSTALL) --no-deps --no-build-isolation --no-cache-dir --target .venv-peers hdmedians==0.14.2
	@echo > $@
