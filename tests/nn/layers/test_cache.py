"""A decoder of the user's own, with a cache."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast import nn
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)
POSITIONS = np.tile(np.arange(6), (2, 1))
SETTINGS = {"num_kv_heads": 1, "causal": True, "rotary": 10.0, "qk_norm": 1e-6, "name": "heads"}
# The stack holds x, the positions and the cache, and a block puts the positions back between them.
BLOCK = nn.Select([0, 1, 2, 1]), nn.Attention(4, 2, cached=True, **SETTINGS), nn.Select([0, 2, 1])
CACHED = nn.Repeat(BLOCK, 2).init((X, POSITIONS, None))
PLAIN = CACHED.replace(layer=nn.Repeat([nn.Attention(4, 2, **SETTINGS)], 2))
STEP = jax.jit(CACHED.__call__)


@given(st.sampled_from([(6,), (3, 3), (1,) * 6, (3, 1, 1, 1)]))
def test_tokens_in_pieces_give_what_they_give_together(pieces):
    cache, outputs = nn.KVCache.empty(2, 2, 8, 1, 2), []
    for rows in np.split(np.arange(6), np.cumsum(pieces)[:-1]):
        y, _, cache = STEP((X[:, rows], POSITIONS[:, rows], cache))
        outputs.append(y)
    assert_close(np.concatenate(outputs, 1), PLAIN(X))


def test_a_negative_position_is_padding_and_one_past_the_slots_gives_nan():
    y, _, _ = STEP((X, POSITIONS - np.array([[2], [-3]]), nn.KVCache.empty(2, 2, 8, 1, 2)))
    assert_close(y[0, 2:], PLAIN(X[:1, 2:])[0])
    assert np.isnan(y[1, 5]).all() and np.isfinite(y[1, :5]).all()


@pytest.mark.parametrize(
    ("positions", "heads", "message"),
    [(None, 1, "positions must be integers"), (POSITIONS, 2, r"needs \(2, 1, 2\)")],
)
def test_a_cache_that_does_not_suit_is_refused(positions, heads, message):
    with pytest.raises(nn.LayerError, match=message):
        CACHED((X, positions, nn.KVCache.empty(2, 2, 8, heads, 2)))
