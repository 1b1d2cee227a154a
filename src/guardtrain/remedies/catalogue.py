"""The list of all remedies, the mildest first, and the advice that a halt gives in a run without `Remedies`."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from guardtrain.core.findings import Experiment, Incident
from guardtrain.core.guard import Guard, Run
from guardtrain.core.incidents import Handler
from guardtrain.core.measurement import Measurement
from guardtrain.errors import InputError, choices
from guardtrain.numerics.blocks import is_compiled, named_modules
from guardtrain.remedies.instability import OWED
from guardtrain.remedies.modules import InFp32, OnReference, Uncompiled, WithoutFp8
from guardtrain.remedies.remedy import Case, Remedy, is_widespread
from guardtrain.remedies.trials import Trials, divergence_in
from guardtrain.remedies.updates import LowerRate, MendRows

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


def candidates(case: Case, run: Run, exclude: Container[str] = ()) -> Iterator[Remedy]:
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
        self.run.health.close(OWED)
        yield

    def review(self, measurement: Measurement, handler: Handler) -> None:
        incident = divergence_in(self.run, measurement) if self.run.halt.is_asked else None
        if incident:
            module = named_modules(self.run.model.module)[incident.where or ""]
            self.run.halt.add(
                **self._advice(Case(incident.tried(Experiment.UNCOMPILED, is_compiled(module))))
            )

    def seek(self, incident: Incident, halts: bool, handler: Handler) -> Incident:
        if not halts:
            return incident
        finding = incident.finding
        if finding.scope == "pass":
            is_unstable = incident.cause == "state" and Trials(self.run, handler).passes_on_earlier_weights()
        else:
            is_unstable = finding.kind == "regression" or (
                finding.kind == "blowup" and is_widespread(incident)
            )
        return incident.noting("", **self._advice(Case(incident, is_unstable=is_unstable)))

    def after_update(self) -> None:
        pass

    def _advice(self, case: Case) -> dict[str, str]:
        for remedy in candidates(case, self.run):
            if remedy.experiment is None or case.incident.experiments.get(remedy.experiment):
                how = "Try Remedies(), which is --heal for a script and guards=heal in the trainer"
                return {"advice": f"{how}, so that {remedy.change}."}
        return {}
