"""The verdict and its wording, from a list of findings alone."""

import json

import pytest

from guardtrain.core.health import Health


def with_findings(*findings, **fields):
    """Each is a key, the step since which it is open, and any options. Its text is its key."""
    health = Health(**fields)
    for key, since, options in findings:
        health.open(key, f"{key}. Try this.", since, **options)
    return health


@pytest.mark.parametrize(
    ("health", "verdict"),
    [
        (Health(), None),
        (Health(well_at=9), "healthy"),
        (Health(well_at=9, has_acted=True), "recovered"),
        (with_findings(("a", 3, {}), has_acted=True), "suspect"),
        (with_findings(("a", 3, {}), ("b", 5, {"is_harm": True})), "degraded"),
    ],
)
def test_the_gravest_thing_decides(health, verdict):
    assert health.verdict == verdict


def test_the_earliest_finding_is_the_cause_unless_a_later_one_explains_it():
    health = with_findings(("late", 9, {}), ("effect", 2, {"follows": "logits"}), ("logits", 4, {}))
    told = health.summary()
    assert told["ailments"] == ["logits", "effect, which the logits explain", "late"]
    assert told["first_cause"] == {"topic": "logits", "step": 4, "text": "logits", "advice": "Try this."}
    health.close("logits")
    assert health.summary()["ailments"] == ["effect", "late"]


def test_a_topic_is_told_once_by_its_gravest_finding():
    health = with_findings(("rise", 2, {}), ("rise: ruin", 5, {"is_harm": True}))
    assert health.summary()["ailments"] == ["rise: ruin"]


@pytest.mark.parametrize(("restored", "left"), [(4, ["timeless"]), (5, ["dated", "timeless"])])
def test_a_rollback_closes_only_what_began_after_its_state(restored, left):
    health = with_findings(("dated", 5, {}), ("timeless", None, {}), ("dated", 8, {}))
    health.rolled_back(restored)
    assert health.summary()["ailments"] == left


def test_it_survives_json():
    health = with_findings(("a", 3, {"is_harm": True}), ("b", None, {"follows": "a"}), well_at=2)
    assert Health().load_state_dict(json.loads(json.dumps(health.state_dict()))) == health
