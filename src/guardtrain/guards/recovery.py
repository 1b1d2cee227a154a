"""The options of recovery: what may be done about a bad step, and how often."""

from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from guardtrain.engine.policy import Policy
from guardtrain.engine.rollback import SavedStates
from guardtrain.guards.base import Guard, options


@options
class Recovery(Guard):
    """Sets the budgets for retries, skips and rollbacks. Detectors get one with these defaults unless you add one."""

    replay: bool = True
    """Whether a step's forward pass may run again, for retries and experiments. Its side effects repeat."""
    window: PositiveInt = 300
    """The number of steps over which the budgets slide."""
    max_retries: NonNegativeInt = 60
    max_skips: NonNegativeInt = 30
    max_rollbacks: NonNegativeInt = 5
    skips_in_a_row: PositiveInt = 3
    """After this many, the next failure is blamed on the state."""
    snapshot_every_n_steps: PositiveInt = 20
    snapshot_budget_gb: NonNegativeFloat | None = None
    """Host memory for each rank's two snapshots. By default, its share of half of what is free."""

    needs_recovery = True

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        budgets = {"retry": self.max_retries, "skip": self.max_skips, "rollback": self.max_rollbacks}
        self.policy = Policy(self.window, budgets, self.skips_in_a_row, self.snapshot_every_n_steps)
        self.saved = SavedStates(self.policy, self.snapshot_budget_gb)

    def bytes_held(self) -> int:
        return sum(slot.bytes_held() for slot in self.saved.slots)

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.policy.load_state_dict(state_dict)
