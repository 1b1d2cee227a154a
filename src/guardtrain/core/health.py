"""The one list of open findings, from which the verdict follows. Each guard opens and closes only its own."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

Verdict = Literal["healthy", "recovered", "suspect", "degraded"]
LOGITS, DIVERGENCE = "runaway logits", "divergence"
"""The topics that more than one guard knows. The first can explain the second."""
FAILING = "failing steps"
"""The core's own finding, which the next step that passes closes."""


@dataclass(frozen=True)
class OpenFinding:
    text: str
    """What is wrong, such as "The loss has been far above its best since step 80"."""
    is_harm: bool
    """Whether the model is measured to be worse. If not, it only may be."""
    since: int | None = None
    """The first step whose state may have it. A rollback to before that step closes it."""
    advice: str = ""
    follows: str | None = None
    """The key of a finding that explains this one, while both are open."""


def topic_of(key: str) -> str:
    """A key is a topic, or `topic: source` if several checks can find that."""
    return key.partition(": ")[0]


@dataclass
class Health:
    findings: dict[str, OpenFinding] = field(default_factory=dict)
    has_acted: bool = False
    first_fault: dict[str, OpenFinding] = field(default_factory=dict)
    """The one that the guards first acted on, by its kind."""
    well_at: int | None = None
    """The last step whose loss was measured to be as good as it has been."""
    halt: dict[str, OpenFinding] = field(default_factory=dict)
    """What has halted the run, by its kind. A resume starts without it."""

    def open(
        self, key: str, message: str, since: int | None, is_harm: bool = False, follows: str | None = None
    ) -> None:
        """The first sentence of `message` says what is wrong, and the rest what to try."""
        text, _, advice = message.partition(". ")
        if key in self.findings and (earlier := self.findings[key].since) is not None:
            since = earlier
        self.findings[key] = OpenFinding(text.removesuffix("."), is_harm, since, advice, follows)

    def unwatched(self, text: str) -> None:
        """A check that did not run is no pass."""
        self.open("unwatched", f"{text}. See `watch_failures` and `notices` in summary.json.", None)

    def close(self, key: str) -> None:
        self.findings.pop(key, None)

    def close_if(self, is_over: Callable[[str], bool]) -> None:
        self.findings = {key: each for key, each in self.findings.items() if not is_over(key)}

    def rolled_back(self, step: int) -> None:
        self.close_if(lambda key: step < (self.findings[key].since or 0))

    def was_well_before(self, step: int) -> bool:
        """Whether the state before `step` is older than all that is open. Much is found some steps after it began."""
        return all(each.since is None or step < each.since for each in self.findings.values())

    @property
    def is_harmed(self) -> bool:
        return any(finding.is_harm for finding in self.findings.values())

    @property
    def verdict(self) -> Verdict | None:
        """None if there is nothing against the model, and no guard has followed its loss."""
        if self.halt or self.is_harmed:
            return "degraded"
        if self.findings:
            return "suspect"
        if self.has_acted:
            return "recovered"
        return None if self.well_at is None else "healthy"

    def reasons(self) -> dict[str, OpenFinding]:
        """The gravest finding of each topic. The earliest comes first, and an effect after its cause."""

        def order(finding: OpenFinding) -> tuple[float, bool]:
            cause = self.findings.get(finding.follows or "", finding)
            return math.inf if cause.since is None else cause.since, cause is not finding

        everything = [*reversed(self.findings.items()), *self.halt.items()]
        by_gravity = sorted(everything, key=lambda pair: (pair[1].is_harm, -(pair[1].since or 0)))
        gravest = {topic_of(key): finding for key, finding in by_gravity}
        return {
            topic: replace(each, text=f"{each.text}, which the {each.follows} explain")
            if each.follows in self.findings
            else each
            for topic, each in sorted(gravest.items(), key=lambda pair: order(pair[1]))
        }

    def summary(self) -> dict[str, Any]:
        reasons = self.reasons()
        causes = [
            {"topic": topic, "step": each.since, "text": each.text, "advice": each.advice}
            for topic, each in (reasons or self.first_fault).items()
        ]
        ailments = [each.text for each in reasons.values()]
        return {"health": self.verdict, "ailments": ailments, "first_cause": causes[0] if causes else None}

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "halt"}

    def load_state_dict(self, state: dict[str, Any]) -> Self:
        self.findings, self.first_fault = (
            {key: OpenFinding(**each) for key, each in state.get(name, {}).items()}
            for name in ("findings", "first_fault")
        )
        self.has_acted, self.well_at = state["has_acted"], state["well_at"]
        return self
