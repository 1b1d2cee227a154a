from hypothesis import given, settings
from hypothesis import strategies as st

from guardtrain.engine.policy import Policy, Trouble

troubles = st.builds(
    Trouble,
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
    snapshot_every=st.integers(1, 8),
)
steps = st.lists(st.one_of(st.just("healthy"), st.just("transient"), troubles), max_size=120)
seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


def drive(policy, sequence, capacity):
    """Play the engine's part. Returns the actions by step, and checks each restore."""
    actions = {}
    verified = {0}  # the steps that began with healthy state, on the line of updates that still stands
    policy.trust(0, capacity)
    for step, happening in enumerate(sequence):
        if happening == "transient" and policy.allows("retry", step):
            policy.retried(step)
            actions[step], happening = "retry", "healthy"
        if happening == "healthy":
            policy.passed()
            if policy.snapshot_is_due(step):
                policy.trust(step, capacity)
                verified.add(step)
            continue
        decision = policy.decide(step, Trouble("pass") if happening == "transient" else happening)
        actions[step] = decision.action
        assert decision.restore is not None or decision.action != "rollback"
        if decision.restore is not None:
            assert decision.restore in verified
            verified = {kept for kept in verified if kept <= decision.restore}
        if getattr(happening, "scope", None) == "state":
            assert decision.action in ("rollback", "halt")
        assert len(policy.snapshots) <= capacity
        if decision.action == "halt":
            break
    return actions


@seeded
@given(policies, steps, st.integers(0, 2))
def test_only_verified_snapshots_are_restored_and_no_budget_is_passed(policy, sequence, capacity):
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
