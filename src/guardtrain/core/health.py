"""The one list of open findings, from which the verdict follows. Each guard opens and closes only its own."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

Verdict = Literal["healthy", "recovered", "suspect", "degraded"]


@dataclass(frozen=True)
class OpenFinding:
    text: str
    """A clause, such as "its loss has been far above its best since step 80"."""
    is_harm: bool
    """Whether the model is measured to be worse. If not, the cause may also be the data."""
    since: int | None = None
    """The first step whose state may have it. A rollback to before that step closes it."""


@dataclass
class Health:
    findings: dict[str, OpenFinding] = field(default_factory=dict)
    has_acted: bool = False
    well_at: int | None = None
    """The last step whose loss was measured to be as good as it has been."""

    def open(self, key: str, text: str, is_harm: bool, since: int | None = None) -> None:
        self.findings[key] = OpenFinding(text, is_harm, since)

    def close(self, key: str) -> None:
        self.findings.pop(key, None)

    def rolled_back(self, step: int) -> None:
        self.findings = {
            key: each for key, each in self.findings.items() if each.since is None or each.since <= step
        }

    @property
    def texts(self) -> list[str]:
        return [finding.text for finding in self.findings.values()]

    @property
    def is_harmed(self) -> bool:
        return any(finding.is_harm for finding in self.findings.values())

    @property
    def verdict(self) -> Verdict | None:
        """None if there is nothing against the model, and no guard has followed its loss."""
        if self.findings:
            return "degraded" if self.is_harmed else "suspect"
        if self.has_acted:
            return "recovered"
        return None if self.well_at is None else "healthy"

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> Self:
        self.findings = {key: OpenFinding(**each) for key, each in state["findings"].items()}
        self.has_acted, self.well_at = state["has_acted"], state["well_at"]
        return self
