"""Planning for a machine other than the one that runs the tests."""

import contextlib
import dataclasses
from unittest import mock

import jax
import pytest

from abreast.programs import _hardware, _rates

describe = _hardware.describe  # before any pretence
GPU = {"backend": "gpu", "kind": "made-up card", "rates": _rates.ACCELERATOR, "cores": 100}
TPU = {**GPU, "backend": "tpu"}
# Steps cost nothing here and the cache is tiny, so small members get the plans of large ones.
FOND_OF_STEPS = {
    "far_cache": 1 << 16,
    "rates": _rates.CPU._replace(operation=0, step=0, copying=1e15, far_miss=1e3),
}
FOND_OF_UNROLLING = {
    "cores": 3,
    "rates": _rates.CPU._replace(operation=0, step=0, copying=1e15, overlap=1),
}


def only_on_a_cpu(reason):
    return pytest.mark.skipif(jax.default_backend() != "cpu", reason=reason)


@contextlib.contextmanager
def pretending(**facts):
    """Arrays stay where they are, but every device is described with those facts."""
    described = _hardware.describe
    with mock.patch.object(
        _hardware, "describe", lambda device: dataclasses.replace(described(device), **facts)
    ):
        yield
