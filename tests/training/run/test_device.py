"""What runs without the host, and how often the host waits for the device."""

import contextlib
from unittest import mock

import jax
import numpy as np
import optax
import pytest

from abreast.mapping import BlockCall
from abreast.training.data import RowTable
from abreast.training.pack import _store
from abreast.training.state import Placement
from tests.hardware import GPU, pretending
from tests.helpers import assert_close
from tests.training.loops import train_alone
from tests.training.problems import DATA, fit, loss, network

ITEMS = [network(i, width) for i, width in enumerate([4, 2, 3, 4])]
METRIC = {"predict": lambda m, batch: batch[0] @ m["w"], "metrics": {"error": lambda y, _: y.max()}}


@contextlib.contextmanager
def counting(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


@contextlib.contextmanager
def reads_of_device_arrays():
    """Counts `jax.device_get`, and refuses other reads of any array that a compiled call gave."""
    call, get = BlockCall.__call__, jax.device_get

    class Sealed:
        def __init__(self, array):
            self.array = array

    def unsealed(tree):
        return jax.tree.map(lambda x: x.array if isinstance(x, Sealed) else x, tree)

    def sealing(self, *args):
        found = call(self, *unsealed(args))
        if isinstance(found, dict):  # scores
            return jax.tree.map(Sealed, found)
        return found[0], *jax.tree.map(Sealed, found[1:])

    with (
        mock.patch.object(BlockCall, "__call__", sealing),
        mock.patch.object(jax, "device_get", side_effect=lambda x: get(unsealed(x))) as spy,
    ):
        yield spy


@pytest.mark.parametrize("extra", [{}, METRIC])
def test_the_host_waits_once_in_an_epoch_that_it_is_needed_for(extra):
    seen = []
    with pretending(**GPU), reads_of_device_arrays() as reads:
        settings = {"validation": DATA, "patience": 9, "batch_size": 8, **extra}
        callback = lambda epoch: seen.append(reads.call_count)  # noqa: E731
        fit(ITEMS, loss, optax.adam(0.01), DATA, epochs=4, callback=callback, **settings)
    assert np.diff(seen).tolist() == [1, 1, 1]


def test_many_epochs_are_one_call_and_stop_where_single_ones_do():
    settings = {"epochs": 60, "validation": (DATA[0], -DATA[1]), "patience": 25}
    with pretending(**GPU), mock.patch("abreast.training.run._loop._CALL_SECONDS", np.inf):
        with counting(BlockCall, "__call__") as calls:
            run = fit(ITEMS, loss, optax.sgd(0.05), DATA, **settings)
        single = fit(ITEMS, loss, optax.sgd(0.05), DATA, callback=lambda _: None, **settings)
    assert calls.call_count <= 4 and run.stopped
    assert_close((run.members, run.history), (single.members, single.history))
    for i, item in enumerate(ITEMS):
        best = int(np.nanargmin(run.history["validation"][:, i])) + 1
        assert run.lengths[i] == min(60, best + 25)
        assert_close(run.members[i], train_alone(item, optax.sgd(0.05), [DATA] * best)[0], 1e-4)


def test_on_an_accelerator_replacing_brings_only_that_member_to_the_host():
    def callback(epoch):
        if epoch.number == 0:
            with counting(Placement, "read") as reads:
                epoch.replace(0, source=3)
            rows.update(len(x) for each in reads.mock_calls for x in jax.tree.leaves(each.args[1]))

    rows, optimizer = set(), optax.sgd(0.1, 0.9)
    with pretending(**GPU):
        run = fit(ITEMS, loss, optimizer, DATA, epochs=3, callback=callback)
    assert rows == {1} and run.plan.programs == 1
    for i, first in enumerate([3, 1, 2, 3]):
        assert_close(run.members[i], train_alone(ITEMS[first], optimizer, [DATA] * 3)[0], 1e-4)


def test_members_with_the_same_rows_share_their_indices():
    folds = [np.arange(5), np.arange(3, 9)]
    rows = [folds[0], folds[1], folds[0].copy(), list(folds[1])] * 100
    table = RowTable.of("rows", rows, 400, 9)
    assert table.indices.size == 11
    assert all(np.array_equal(table.of_member(i), row) for i, row in enumerate(rows))


def test_handing_back_the_members_is_traced_once():
    with pretending(**GPU):
        run = fit(ITEMS, loss, optax.sgd(0.05), DATA, epochs=1)
        with counting(_store, "_resized") as traces:
            run = run.resume(1)
    assert not traces.called
    for member, item in zip(run.members, ITEMS, strict=True):
        assert_close(member, train_alone(item, optax.sgd(0.05), [DATA] * 2)[0], 1e-4)
