import pytest

from critic_core.detection.identity import IdentityEvidence, classify_identity


@pytest.mark.parametrize(
    ("fields", "identity"),
    [
        ({"matching_letter_count": 30, "foreign_letter_count": 11}, "same"),
        ({"similarity": 0.75}, "same"),
        ({"similarity": 0.45, "matching_letter_count": 20}, "same"),
        ({"similarity": 0.45}, "doubtful"),
        ({"matching_letter_count": 30, "is_mirrored": True}, "doubtful"),
        ({"matching_letter_count": 30, "is_recolored": True}, "doubtful"),
        ({"similarity": 0.8, "foreign_letter_count": 25}, "doubtful"),
        ({"similarity": 0.5, "matching_letter_count": 4, "foreign_letter_count": 25}, "other"),
        ({"is_recolored": True}, "other"),
    ],
)
def test_classify_identity(fields, identity):
    actual, reason = classify_identity(IdentityEvidence(**fields))
    assert actual == identity
    assert bool(reason) == (identity != "same")
