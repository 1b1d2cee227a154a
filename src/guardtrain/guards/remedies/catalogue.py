"""The list of all remedies, the mildest first, and the advice that a halt gives in a run without `Remedies`."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from guardtrain.engine.findings import Damage, Divergence, Incident
from guardtrain.engine.watcher import Context, RemedyTrials
from guardtrain.errors import InputError, choices
from guardtrain.guards.base import Guard
from guardtrain.guards.remedies.modules import InFp32, OnReference, Uncompiled, WithoutFp8
from guardtrain.guards.remedies.remedy import Case, Remedy, is_widespread
from guardtrain.guards.remedies.updates import LowerRate, MendRows
from guardtrain.numerics.blocks import is_compiled, named_modules

KINDS: dict[str, type[Remedy]] = {
    kind.name: kind for kind in (Uncompiled, WithoutFp8, InFp32, OnReference, MendRows, LowerRate)
}


def kind_named(name: str) -> type[Remedy]:
    if name not in KINDS:
        raise InputError(f"{name!r} is not a remedy. {choices(name, KINDS)}")
    return KINDS[name]


def from_spec(spec: str, found_at: int | None = None) -> Remedy:
    """The remedy that a name such as `rate:0.25` stands for."""
    name, _, target = spec.partition(":")
    return kind_named(name)(target, found_at)


def candidates(case: Case, run: Context, exclude: Container[str] = ()) -> Iterator[Remedy]:
    """Every remedy that fits the case and is not in force yet, the mildest first. All ranks call this together."""
    for name, kind in KINDS.items():
        if name not in exclude:
            yield from (each for each in kind.candidates(case, run) if each not in case.in_force)


class Advice(Guard):
    """Joins a run that has no `Remedies`, so that a halt can still name the remedy that would probably help.

    It changes nothing, and goes by the experiments that the diagnosis has already made.
    """

    @contextmanager
    def attached(self) -> Iterator[None]:
        # A checkpoint may say that the run has yet to catch up after a remedy. Only `Remedies` can clear that.
        self.run.health.set("remedy", None)
        yield

    def advise(self, incident: Incident, remedy_trials: RemedyTrials) -> str | None:
        finding, passed = incident.finding, incident.experiments
        if isinstance(finding, Divergence):
            module = named_modules(self.run.model().module)[finding.where or ""]
            passed = {"fp32": True} if finding.agrees_in_fp32 else {"uncompiled": is_compiled(module)}
        if finding.scope == "pass":
            is_unstable = incident.cause == "state" and remedy_trials.passes_on_earlier_weights()
        else:
            is_unstable = isinstance(finding, Damage) or (
                finding.kind == "blowup" and is_widespread(incident)
            )
        case = Case(incident, is_unstable=is_unstable)
        for remedy in candidates(case, self.run):
            if remedy.experiment is None or passed.get(remedy.experiment):
                return (
                    f"The evidence points to a remedy: {remedy.change}. "
                    "To have it tried, add Remedies() to the guards, or guards=heal to the command."
                )
        return None
