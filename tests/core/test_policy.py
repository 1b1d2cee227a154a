from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardtrain.core.findings import Experiment, Finding, Incident
from guardtrain.core.measurement import Measurement
from guardtrain.core.policy import Policy


def trouble(scope="pass", where=None, may_be_new_normal=False, old_batch_fails=False):
    finding = Finding("", scope=scope, where=where, may_be_new_normal=may_be_new_normal)
    return Incident(0, finding, Measurement(0)).tried(Experiment.LAST_GOOD_BATCH, not old_batch_fails)


troubles = st.builds(
    trouble,
    st.sampled_from(["pass", "state", "settings"]),
    st.sampled_from(["a", "b"]),
    st.booleans(),
    st.booleans(),
)
policies = st.builds(
    Policy,
    window=st.integers(1, 30),
    budgets=st.fixed_dictionaries({action: st.integers(0, 5) for action in ("retry", "skip", "rollback")}),
    skips_in_a_row=st.integers(1, 4),
)
steps = st.lists(st.one_of(st.just("healthy"), st.just("transient"), troubles), max_size=120)
seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


def drive(policy, sequence, capacity):
    """Play the engine's part, with a snapshot in every fourth step. Returns the actions by step."""
    actions, saved = {}, [0][:capacity]
    for step, happening in enumerate(sequence):
        if happening == "transient":
            is_cured = policy.allows("retry", step)
            happening = replace(trouble(), cured=Measurement(step) if is_cured else None)
        if happening != "healthy":
            decision = policy.decide(replace(happening, step=step), saved)
            actions[step] = decision.action
            assert decision.restore is not None or decision.action != "rollback"
            assert happening.finding.scope != "state" or decision.action in ("rollback", "halt")
            if decision.restore is not None:
                saved = saved[: saved.index(decision.restore) + 1]
        if actions.get(step) == "halt":
            break
        if actions.get(step) in (None, "retry"):
            policy.passed()
            if capacity and step % 4 == 0:
                saved = [*saved, step][-capacity:]
    return actions


@seeded
@given(policies, steps, st.integers(0, 2))
def test_only_saved_states_are_restored_and_no_budget_is_passed(policy, sequence, capacity):
    actions = drive(policy, sequence, capacity)
    for action, budget in policy.budgets.items():
        for end in actions:
            assert (
                sum(actions.get(step) == action for step in range(end - policy.window + 1, end + 1)) <= budget
            )


@seeded
@given(policies, troubles, st.integers(0, 2))
def test_trouble_that_never_stops_is_ended(policy, trouble, capacity):
    """By a halt or by accepting a new level, even when the window is too short for a budget to fill."""
    actions = drive(policy, [trouble] * 60, capacity)
    assert {"halt", "log"} & set(actions.values())


def ladder(**changes):
    budgets = {"retry": 2, "skip": 9, "rollback": 1}
    return Policy(**{"window": 10, "budgets": budgets, "skips_in_a_row": 3} | changes)


def failing(happening, *steps):
    return [happening if step in steps else "healthy" for step in range(max(steps) + 1)]


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        (failing(trouble("state"), *range(5, 100, 12)), "rollback " * 8),
        (failing(trouble("state"), 5, 12), "rollback halt"),
        (failing("transient", 1, 2, 3), "retry retry skip"),
        ([trouble(old_batch_fails=True)] * 9, "skip skip skip rollback skip skip skip halt"),
        ([trouble("settings")] * 9, "skip skip skip halt"),
        ([trouble(may_be_new_normal=True)] * 4, "skip skip skip log"),
        (
            [trouble(may_be_new_normal=True, old_batch_fails=True)] * 8,
            "skip skip skip rollback skip skip skip log",
        ),
    ],
    ids=[
        "rare",
        "frequent",
        "transient",
        "lasting",
        "a hyperparameter",
        "a new level",
        "damaged weights first",
    ],
)
def test_the_ladder(sequence, expected):
    assert list(drive(ladder(), sequence, capacity=2).values()) == expected.split()


@pytest.mark.parametrize(("where", "restored"), [("a", 4), ("b", 8)])
def test_only_a_fault_that_recurs_goes_to_the_older_snapshot(where, restored):
    policy = ladder(budgets={"rollback": 2})
    assert policy.decide(replace(trouble("state", "a"), step=9), [4, 8]).restore == 8
    assert policy.decide(replace(trouble("state", where), step=11), [4, 8]).restore == restored
