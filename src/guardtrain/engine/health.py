"""How the model is doing, as far as the guards have measured it. The summary and the checkpoints read this."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Health:
    ailments: dict[str, str] = field(default_factory=dict)
    """What is wrong with the model now. Each key names a check, and its value says what that check has found."""
    was_ill: bool = False
    well_at: int | None = None
    """The last step whose loss was measured to be as good as it has been."""
    remedies: list[dict[str, Any]] = field(default_factory=list)
    """Those in force, for the summary. The guard that applies them is the one to save them."""

    def set(self, check: str, ailment: str | None) -> None:
        if ailment is None:
            self.ailments.pop(check, None)
        else:
            self.ailments[check], self.was_ill = ailment, True

    def was_well_before(self, step: int) -> bool:
        """Whether the state from before `step` is older than the present rise in the loss."""
        return step <= (self.well_at or 0)

    def verdict(self, has_acted: bool) -> Literal["healthy", "recovered", "degraded"] | None:
        """None if there is nothing against the model, and no guard has followed its loss."""
        if self.ailments:
            return "degraded"
        return "recovered" if has_acted or self.was_ill else None if self.well_at is None else "healthy"

    def state_dict(self) -> dict[str, Any]:
        return {"ailments": dict(self.ailments), "was_ill": self.was_ill, "well_at": self.well_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ailments, self.was_ill, self.well_at = (
            dict(state["ailments"]),
            state["was_ill"],
            state["well_at"],
        )
