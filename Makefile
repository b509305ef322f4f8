PYTHON ?= python3
VENV ?= .venv

PYTEST = $(VENV)/bin/python -m pytest -q -n 2 --dist worksteal
NUMERICAL_CORE = tests/programs/passes tests/mapping/test_maps.py tests/mapping/test_multihead.py \
	tests/nn/layers/test_layers.py tests/release/test_seeded.py

.PHONY: demo test test-quick test-optimized coverage lint bench clean

demo: .venv-demo/ready
	.venv-demo/bin/python -m abreast.demo

test: $(VENV)/ready
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/ready
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow" $(ARGS)

test-optimized: $(VENV)/ready
	ABREAST_TEST_OPTIMIZED=1 $(PYTEST) $(NUMERICAL_CORE) $(ARGS)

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
