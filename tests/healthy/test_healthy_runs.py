"""The first promise: the guards leave a healthy run alone, with remedies on too, and say little about it."""

import functools

import pytest

import guardtrain
from tests.healthy import RUNS


@functools.cache
def guarded_runs(run):
    """With remedies on, and also without if the guards saw anything. Until they do, the remedies only look on."""
    healing = run.train(guardtrain.default_guards(guardtrain.Remedies()))
    is_quiet = not healing.events and healing.summary["health"] == "healthy"
    return [healing] if is_quiet else [healing, run.train(guardtrain.default_guards())]


@pytest.mark.parametrize("run", RUNS.values(), ids=lambda run: f"{run.family}-{run.name}")
def test_a_healthy_run_is_untouched(run):
    twin = run.train()
    assert twin.learned, f"the run is not healthy: its error is {twin.error:.3g}, and its goal {run.goal}"
    assert run.untrained_error() > run.goal, "the goal is met without training"

    for guarded, remedies in zip(guarded_runs(run), (True, False), strict=False):
        story = "\n".join(
            [
                f"{run.why} Its error is {twin.error:.3g} without guards, and {guarded.error:.3g} with ({remedies=}).",
                *(f"step {e['step']}: {e['action']}: {e['message']}" for e in guarded.events[:8]),
            ]
        )
        assert guarded.halt is None, story
        assert {event["action"] for event in guarded.events} <= {"log"}, story
        assert not guarded.differences(twin), story
        has_evidence = remedies and "regression" in {event["kind"] for event in guarded.events}
        assert twin.calls <= guarded.calls <= twin.calls + 3 * has_evidence, story
        assert len(guarded.events) <= 5, story
        assert "setup" not in {event["kind"] for event in guarded.events}, story
        assert guarded.summary["status"] == "finished", story
        assert guarded.summary.get("health") != "degraded", story


def test_at_most_one_in_ten_is_suspect():
    suspect = [name for name, run in RUNS.items() if guarded_runs(run)[-1].summary["health"] == "suspect"]
    assert len(suspect) <= len(RUNS) / 10, suspect


def test_twins_are_equal_and_other_seeds_are_not():
    run = RUNS["batch_norm_on_raw_features"]
    first = run.train()
    assert {name.partition("/")[0] for name in first.state} == {"weights", "buffers", "optimizer"}
    assert not first.differences(run.train())
    assert first.differences(run.train(seed=1))


@pytest.mark.parametrize("seed", [14, 20])
def test_weights_that_grew_from_zero_before_the_loss_rose_are_no_explosion(seed):
    assert RUNS["td_values_grow"].train(guardtrain.default_guards(), seed=seed).summary["health"] == "suspect"
