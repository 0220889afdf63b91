import numpy as np

from critic_core.datasets.synthetic.pairs import make_pair


def test_make_pair_is_deterministic_and_changes_only_defects():
    pair, again = make_pair(7, 2), make_pair(7, 2)
    assert np.array_equal(pair.generated, again.generated)
    assert np.array_equal(pair.truth, make_pair(7, 0).generated)
    changed = np.abs(pair.generated - pair.truth).max(-1) > 0.02
    for defect in pair.defects:
        assert changed[defect.box.slices].any()
        changed[defect.box.pad(3).slices] = False
    assert not changed.any()
