PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint bench clean

demo: .venv-demo/ready
	.venv-demo/bin/python -m abreast.demo

test: $(VENV)/ready
	$(VENV)/bin/python -m pytest -q -n 2 $(ARGS)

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
