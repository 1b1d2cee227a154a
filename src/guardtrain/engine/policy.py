"""Chooses among retry, skip, rollback and halt, and keeps their budgets. It is a state machine with no tensors."""

import copy
from dataclasses import dataclass, field
from typing import Any, Literal

from guardtrain.records.event import COUNTERS, Action

Scope = Literal["pass", "state", "settings"]
SCOPES = ("state", "settings", "pass")
"""The gravest first."""


@dataclass(frozen=True)
class Trouble:
    """A failure that a retry did not cure."""

    scope: Scope
    where: str | None = None
    may_be_new_normal: bool = False
    weights_are_suspect: bool = False
    batch_is_culprit: bool = False
    sound_step: int | None = None
    """The state is known to be damaged at the start of any later step."""


@dataclass(frozen=True)
class Decision:
    action: Action
    restore: int | None = None
    """The step whose snapshot, or else checkpoint, to go back to."""
    reason: str = ""


@dataclass
class Policy:
    window: int
    budgets: dict[str, int]
    skips_in_a_row: int
    snapshot_every: int

    snapshots: list[int] = field(default_factory=list)
    """The steps of the snapshots that may be restored, oldest first."""
    last_well: int | None = None
    """While the loss is above its best, the last step at which it was not. A snapshot from then is held on to."""
    _spent: dict[str, list[int]] = field(default_factory=lambda: {action: [] for action in COUNTERS})
    _failing_since: int | None = None
    _streak: int = 0
    _rolled_back_in_streak: bool = False
    _next_snapshot: int = 0
    _last_rollback: tuple[int, str | None] | None = None

    def allows(self, action: str, step: int) -> bool:
        """The window stands still while steps keep failing, or a short one would let a dead run go on."""
        start = (step if self._failing_since is None else self._failing_since) - self.window
        self._spent[action] = [past for past in self._spent[action] if past > start]
        return len(self._spent[action]) < self.budgets[action]

    def retried(self, step: int) -> None:
        assert self.allows("retry", step)
        self._spent["retry"].append(step)

    def passed(self) -> None:
        self._failing_since, self._streak, self._rolled_back_in_streak = None, 0, False

    @property
    def has_skipped_enough(self) -> bool:
        return self._streak >= self.skips_in_a_row

    def is_nearly_spent(self, step: int) -> bool:
        """Whether one more failed step could be a halt."""
        return not self.allows("skip", step) or (
            self.has_skipped_enough and not self.allows("rollback", step)
        )

    def snapshot_is_due(self, step: int) -> bool:
        return step >= self._next_snapshot or step in self.snapshots

    def trust(self, step: int, capacity: int) -> None:
        """The state at the start of `step` measured healthy, and is kept if there is room."""
        steps, held = sorted({*self.snapshots, step}), self.held
        self.snapshots = steps[max(0, len(steps) - capacity) :]
        if capacity > 1 and held is not None and held not in self.snapshots:
            self.snapshots[0] = held
        self._next_snapshot = step + self.snapshot_every

    @property
    def held(self) -> int | None:
        return None if self.last_well is None else self.snapshot_before(self.last_well)

    def snapshot_before(self, step: int) -> int | None:
        """The newest that was taken when `step` began, or earlier."""
        return max((kept for kept in self.snapshots if kept <= step), default=None)

    def decide(self, step: int, trouble: Trouble, checkpoint: int | None = None) -> Decision:
        """`checkpoint` is the step of the last one, for when there is no snapshot."""
        if self._failing_since is None:
            self._failing_since = step
        if trouble.sound_step is not None:
            self.snapshots = [kept for kept in self.snapshots if kept <= trouble.sound_step]
        newest = self.snapshots[-1] if self.snapshots else checkpoint
        if trouble.scope == "state":
            return self._roll_back(step, trouble, newest, "")
        if self.has_skipped_enough and not trouble.batch_is_culprit:
            streak = f"{self._streak + 1} steps in a row have failed. "
            can_blame_weights = trouble.weights_are_suspect and not self._rolled_back_in_streak
            if trouble.may_be_new_normal and not (can_blame_weights and newest is not None):
                self.passed()
                return Decision("log", reason="It has lasted, so it is taken as the new level.")
            if trouble.scope == "settings":
                return Decision("halt", reason=streak + "No rollback can cure a hyperparameter.")
            if newest is not None:
                return self._roll_back(step, trouble, newest, streak)
        if not self.allows("skip", step):
            return Decision("halt", reason=self._spent_budget("skip"))
        self._spent["skip"].append(step)
        self._streak += 1
        return Decision("skip")

    def would_halt(self, step: int, trouble: Trouble, checkpoint: int | None = None) -> bool:
        return copy.deepcopy(self).decide(step, trouble, checkpoint).action == "halt"

    def remedied(self, restore: int | None) -> None:
        """The cause of the failures so far is gone, so they no longer count. Remedies have a budget of their own."""
        self.passed()
        self._spent["skip"], self._spent["rollback"], self._last_rollback = [], [], None
        if restore is not None:
            self.snapshots = [kept for kept in self.snapshots if kept <= restore]
            self.last_well, self._next_snapshot = None, 0

    def _roll_back(self, step: int, trouble: Trouble, target: int | None, reason: str) -> Decision:
        if target is None:
            return Decision("halt", reason="There is no snapshot or checkpoint to go back to.")
        if self._last_rollback == (target, trouble.where) and len(self.snapshots) > 1:
            target = self.snapshots[-2]  # it came back from the same start, so its seed may be older
        self.snapshots = [kept for kept in self.snapshots if kept <= target]
        if not self.allows("rollback", step):
            return Decision(
                "halt", target, reason + self._spent_budget("rollback") + " No rollback cures it."
            )
        self._spent["rollback"].append(step)
        self._streak, self._rolled_back_in_streak = 0, True
        self._last_rollback = (target, trouble.where)
        self._next_snapshot = step + self.snapshot_every  # keep the older one until this has held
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
