PYTHON ?= python3
VENV ?= .venv

PYTEST = $(VENV)/bin/python -m pytest -q -n 2 --dist worksteal
NUMERICAL_CORE = tests/programs/passes tests/mapping/test_maps.py tests/mapping/test_multihead.py \
	tests/nn/layers/test_layers.py tests/release/test_seeded.py tests/programs/test_jax_versions.py
TRAINING_AND_PACKS = $(addprefix tests/training/test_fit.py::, \
		test_shuffled_batches_cover_each_epoch_and_train_as_plain_optax_does \
		test_a_failed_member_keeps_its_last_good_weights_and_the_rest_go_on) \
	$(addprefix tests/training/pack/test_packs.py::, \
		test_members_with_other_batch_sizes_and_folds_share_a_program \
		test_layers_with_state_dropout_and_other_activations \
		test_early_stopping_gives_each_its_best) \
	$(addprefix tests/mapping/test_packs.py::, \
		test_a_shared_leaf_gets_the_sum_of_its_gradients \
		test_a_member_that_is_not_finite_harms_no_other)
RELIES_ON_PACKAGES = interop or checkpoint or storage or models or passes or test_seeded

.PHONY: demo test test-quick test-extended test-core test-oldest test-optimized fuzz coverage lint \
	bench docs docs-outputs clean

demo: .venv-demo/ready
	.venv-demo/bin/python -m abreast.demo

test: $(VENV)/ready
	$(PYTEST) -m "not extended" $(ARGS)

test-quick: $(VENV)/ready
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not extended" $(ARGS)

test-extended: $(VENV)/ready
	$(PYTEST) -m extended $(ARGS)

test-core: $(VENV)/ready
	$(PYTEST) $(NUMERICAL_CORE) $(ARGS)

test-optimized: $(VENV)/ready
	ABREAST_TEST_OPTIMIZED=1 $(PYTEST) $(NUMERICAL_CORE) $(TRAINING_AND_PACKS) $(ARGS)

test-oldest: VENV = .venv-oldest
test-oldest: .venv-oldest/ready
	$(PYTEST) -k "fuzz or (not extended and (not slow or $(RELIES_ON_PACKAGES)))" $(ARGS)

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

# The site is built from a copy with the checkout's layout, so that the same links work in both.
docs: .venv-docs/ready
	rm -rf build/manual
	mkdir -p build/manual
	cp -R *.md LICENSE benchmarks docs examples build/manual
	PATH=".venv-docs/bin:$$PATH" zensical build --clean --strict

docs-outputs: $(VENV)/ready
	ABREAST_WRITE_DOCS=1 $(PYTEST) tests/test_docs.py -k snippets $(ARGS)

clean:
	rm -rf .venv .venv-* build site

.venv-demo/ready .venv-docs/ready: .venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@

.venv-oldest/ready: PINS = $$(.ci/minimum-versions)
$(sort $(VENV)/ready .venv-oldest/ready): pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
