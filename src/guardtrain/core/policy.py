"""Chooses among retry, skip, rollback and halt, and keeps their budgets. It is a state machine with no tensors."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from guardtrain.core.findings import Experiment, Incident
from guardtrain.records.event import COUNTERS, Action

NOTHING_SAVED = "There is no snapshot or checkpoint to go back to."


@dataclass(frozen=True)
class Decision:
    action: Action
    restore: int | None = None
    """The step whose saved state to go back to."""
    reason: str = ""


@dataclass
class Policy:
    window: int
    budgets: dict[str, int]
    skips_in_a_row: int

    _spent: dict[str, list[int]] = field(default_factory=lambda: {action: [] for action in COUNTERS})
    _failing_since: int | None = None
    _streak: int = 0
    _rolled_back_in_streak: bool = False
    _last_rollback: tuple[int, str | None] | None = None

    def allows(self, action: str, step: int) -> bool:
        """The window stands still while steps keep failing, or a short one would let a dead run go on."""
        start = (step if self._failing_since is None else self._failing_since) - self.window
        self._spent[action] = [past for past in self._spent[action] if past > start]
        return len(self._spent[action]) < self.budgets[action]

    def passed(self) -> None:
        self._failing_since, self._streak, self._rolled_back_in_streak = None, 0, False

    def remedied(self) -> None:
        """The cause of the failures so far is gone, so they no longer count. Remedies have a budget of their own."""
        self.passed()
        self._spent["skip"], self._spent["rollback"], self._last_rollback = [], [], None

    @property
    def has_skipped_enough(self) -> bool:
        return self._streak >= self.skips_in_a_row

    def is_stuck(self, step: int) -> bool:
        """Whether the steps before `step` have failed for longer than a few bad batches explain, or all of them."""
        since = self._failing_since
        return since is not None and (since == 0 or step - since > self.skips_in_a_row)

    def is_nearly_spent(self, step: int) -> bool:
        """Whether one more failed step could be a halt."""
        return not self.allows("skip", step) or (
            self.has_skipped_enough and not self.allows("rollback", step)
        )

    def decide(self, incident: Incident, saved: Sequence[int], can_skip: bool = True) -> Decision:
        """`saved` has the steps that a rollback could go back to, oldest first."""
        step, finding = incident.step, incident.finding
        if incident.cured:
            self._spent["retry"].append(step)
            return Decision("retry")
        if self._failing_since is None:
            self._failing_since = step
        if finding.scope == "state" or not can_skip:
            return self._roll_back(incident, saved, "")

        is_only_the_batch = finding.is_bad_value and incident.cause == "batch"
        if self.has_skipped_enough and not is_only_the_batch:
            streak = f"{self._streak + 1} steps in a row have failed. "
            old_batch_fails = incident.experiments.get(Experiment.LAST_GOOD_BATCH) is False
            blames_weights = old_batch_fails and bool(saved) and not self._rolled_back_in_streak
            if finding.may_be_new_normal and not blames_weights:
                self.passed()
                return Decision("log", reason="It has lasted, so it is taken as the new level.")
            if finding.scope == "settings":
                return Decision("halt", reason=streak + "No rollback can cure a hyperparameter.")
            if saved:
                return self._roll_back(incident, saved, streak)
        if not self.allows("skip", step):
            return Decision("halt", reason=self._spent_budget("skip"))
        self._spent["skip"].append(step)
        self._streak += 1
        return Decision("skip")

    def would_halt(self, incident: Incident, saved: Sequence[int], can_skip: bool) -> bool:
        return copy.deepcopy(self).decide(incident, saved, can_skip).action == "halt"

    def _roll_back(self, incident: Incident, saved: Sequence[int], reason: str) -> Decision:
        if not saved:
            return Decision("halt", reason=NOTHING_SAVED)
        target = saved[-1]
        if self._last_rollback == (target, incident.where) and len(saved) > 1:
            target = saved[-2]  # it came back from the same start, so its seed may be older
        if not self.allows("rollback", incident.step):
            return Decision("halt", target, self._spent_budget("rollback"))
        self._spent["rollback"].append(incident.step)
        self._streak, self._rolled_back_in_streak = 0, True
        self._last_rollback = (target, incident.where)
        return Decision("rollback", target, reason.strip())

    def _spent_budget(self, action: str) -> str:
        count = self.budgets[action]
        return f"The budget of {count} {action if count == 1 else COUNTERS[action]} in {self.window} steps is spent."

    def state_dict(self) -> dict[str, Any]:
        spent = {action: list(steps) for action, steps in self._spent.items()}
        return {
            "spent": spent,
            "failing_since": self._failing_since,
            "streak": self._streak,
            "rolled_back_in_streak": self._rolled_back_in_streak,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._spent = {action: list(steps) for action, steps in state["spent"].items()}
        self._failing_since = state["failing_since"]
        self._streak, self._rolled_back_in_streak = state["streak"], state["rolled_back_in_streak"]
