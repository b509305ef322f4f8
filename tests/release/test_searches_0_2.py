"""A search and a blend that release 0.2.0 pickled still give the results that they gave then."""

import pickle
from pathlib import Path

from tests.helpers import assert_close
from tests.release.programs_0_2 import X


def test_the_pickled_search_and_blend_open_whole():
    saved = pickle.loads((Path(__file__).parent / "search_0_2_jax_0_10.pickle").read_bytes())
    found, blend, batch = saved["search"], saved["blend"], (X, None)
    assert_close((found.scores, found.out_of_fold(1)), (saved["scores"], saved["out_of_fold"]))
    assert_close((blend.predict(batch), blend.spread(batch)), (saved["outputs"], saved["spread"]))
    assert_close(found.ensemble().weights, saved["weights"])
    assert len(found.members_of(0)) == len(found.folds) == 2
    assert "width" in found.table()
