"""Oracles and measures that several test files use."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from jax.extend.core import jaxprs_in_params

STRATEGIES = ["auto", "vmap", "scan", "loop"]
few_examples = settings(max_examples=settings().max_examples // 2)  # where each compiles at length


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def devices(count):
    """The CPU is split into four, but a machine with an accelerator may have fewer."""
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices")
    return jax.devices()[:count]


def loop(fn, *sequences):
    """The oracle: a Python loop, stacked."""
    return jax.tree.map(lambda *rows: jnp.stack(rows), *map(fn, *sequences))


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if not hasattr(b, "dtype") and not isinstance(b, int | float):
            assert a == b
            continue
        if hasattr(b, "dtype") and jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.shape(a) == np.shape(b)
        a, b = np.asarray(a, np.complex128), np.asarray(b, np.complex128)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def equations(fn, *args):
    """Every equation of the traced program, at any depth."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


@contextlib.contextmanager
def compilations():
    """Collects one entry for each compilation inside the block."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def scratch(fn, *args):
    """The bytes that the compiler reserves, with none left for its library calls to allocate."""
    lowered = jax.jit(fn).lower(*args)
    analysis = lowered.compile({"xla_cpu_experimental_ynn_fusion_type": ""}).memory_analysis()
    return analysis.temp_size_in_bytes
