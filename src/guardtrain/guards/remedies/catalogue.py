"""All remedies, the mildest first, and the advice that a halt gives when none may be applied."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from guardtrain.engine.findings import Damage, Divergence, Incident
from guardtrain.engine.watcher import Clinic, Context
from guardtrain.errors import InputError, choices
from guardtrain.guards.base import Guard
from guardtrain.guards.remedies.precision import InFp32, WithoutFp8
from guardtrain.guards.remedies.rate import LowerRate
from guardtrain.guards.remedies.reference import OnReference
from guardtrain.guards.remedies.remedy import Case, Remedy, is_widespread
from guardtrain.guards.remedies.rows import MendRows
from guardtrain.guards.remedies.uncompiled import Uncompiled
from guardtrain.numerics.blocks import is_compiled, named_modules

KINDS: dict[str, type[Remedy]] = {
    kind.name: kind for kind in (Uncompiled, WithoutFp8, InFp32, OnReference, MendRows, LowerRate)
}


def kind_named(name: str) -> type[Remedy]:
    if name not in KINDS:
        raise InputError(f"{name!r} is not a remedy. {choices(name, KINDS)}")
    return KINDS[name]


def from_spec(spec: str, found_at: int | None = None) -> Remedy:
    name, _, target = spec.partition(":")
    return kind_named(name)(target, found_at)


def candidates(case: Case, run: Context, exclude: Container[str] = ()) -> Iterator[Remedy]:
    """All ranks call this together."""
    for name, kind in KINDS.items():
        if name not in exclude:
            yield from (each for each in kind.candidates(case, run) if each not in case.in_force)


class Advice(Guard):
    """Stands in for `Remedies` in a run without it. It tries nothing, and goes by the diagnosis."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.run.health.set("remedy", None)  # a checkpoint may bring it, and nothing here would follow it up
        yield

    def advise(self, incident: Incident, clinic: Clinic) -> str | None:
        finding, passed = incident.finding, incident.experiments
        if isinstance(finding, Divergence):
            module = named_modules(self.run.model().module)[finding.where or ""]
            passed = {"fp32": True} if finding.agrees_in_fp32 else {"uncompiled": is_compiled(module)}
        if finding.scope == "pass":
            is_unstable = incident.cause == "state" and clinic.passes_on_earlier_weights()
        else:
            is_unstable = isinstance(finding, Damage) or (
                finding.kind == "blowup" and is_widespread(incident)
            )
        case = Case(incident, is_unstable=is_unstable)
        for remedy in candidates(case, self.run):
            if remedy.proof is None or passed.get(remedy.proof):
                return (
                    f"The evidence points to a remedy: {remedy.change}. "
                    "To have it tried, add Remedies() to the guards, or guards=heal to the command."
                )
        return None
