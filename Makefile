PYTHON ?= python3
VENV ?= .venv

PYTEST = $(VENV)/bin/python -m pytest -q -n 2 --dist worksteal
NUMERICAL_CORE = tests/programs/passes tests/mapping/test_maps.py tests/mapping/test_multihead.py \
	tests/nn/layers/test_layers.py tests/release/test_seeded.py tests/programs/test_jax_versions.py

.PHONY: demo test test-quick test-core test-oldest test-optimized fuzz coverage lint bench clean

demo: .venv-demo/ready
	.venv-demo/bin/python -m abreast.demo

test: $(VENV)/ready
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/ready
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow" $(ARGS)

test-core: $(VENV)/ready
	$(PYTEST) $(NUMERICAL_CORE) $(ARGS)

test-optimized: $(VENV)/ready
	ABREAST_TEST_OPTIMIZED=1 $(PYTEST) $(NUMERICAL_CORE) $(ARGS)

# Leaves out slow tests that only repeat what others show of the packages we depend on.
test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="$$(.ci/minimum-versions)" \
		ARGS="-k 'not (snippets_run or test_examples_learn or test_ppo or test_two_processes)' $(ARGS)"

fuzz: $(VENV)/ready
	$(VENV)/bin/python -m tests.fuzz.run $(ARGS)

coverage: $(VENV)/ready
	$(PYTEST) --cov=abreast --cov-report=term-missing:skip-covered --cov-report=html $(ARGS)

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/ready
	$(VENV)/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-*

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --editable ".[demo]"
	touch $@

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
