"""Finds by experiment the mildest remedies with which a failed step passes. All ranks do this together."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from guardtrain.engine.findings import Incident
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Clinic
from guardtrain.guards.remedies.remedy import Case, Remedy

_SAME_LOSS = 0.1
"""The share by which a remedy may raise a loss. It may change the rounding, and the masks of dropout."""

Plan = list[tuple[Remedy, Incident]]
"""Remedies, each with the incident that it is for."""
Found = tuple[Plan, Measurement] | None


@dataclass
class Search:
    clinic: Clinic
    candidates: Callable[[Case], Iterator[Remedy]]
    trying: Callable[[Sequence[Remedy]], AbstractContextManager[None]]
    """Has remedies in force for a while, beside those that stay."""
    noise: float
    """How far the loss moves from step to step."""
    tried: list[Remedy] = field(default_factory=list)

    def run(self, case: Case, most: int, earlier: Plan | None = None) -> Found:
        """If a cure is found, the gradients that it gave are in place. It has at `most` so many remedies."""
        earlier, fitting = earlier or [], [each for each in self.candidates(case) if each.proof]
        return (
            self._first_of([each for each in fitting if each.target], case, earlier)
            or (self._look_behind(fitting, case, most, earlier) if len(earlier) + 1 < most else None)
            or self._first_of([each for each in fitting if not each.target], case, earlier)
        )

    def _first_of(self, remedies: list[Remedy], case: Case, earlier: Plan) -> Found:
        for remedy in remedies:
            self.tried.append(remedy)
            plan = [*earlier, (remedy, case.incident)]
            if measurement := self._test([each for each, _ in plan]):
                return plan, measurement
        return None

    def _look_behind(self, remedies: list[Remedy], case: Case, most: int, earlier: Plan) -> Found:
        """One fault can hide another. Cure the one that the diagnosis has proved, and see what fails then."""
        proved = next((each for each in remedies if case.incident.experiments.get(each.proof or "")), None)
        if proved is None:
            return None
        plan = [*earlier, (proved, case.incident)]
        with self.trying([each for each, _ in plan]):
            behind = self.clinic.examine()
        if behind is None or proved.should_have_prevented(hidden := replace(case, incident=behind)):
            return None
        return self.run(replace(hidden, in_force=(*case.in_force, proved)), most, plan)

    def _test(self, remedies: Sequence[Remedy]) -> Measurement | None:
        """The step must pass with them, fail without, and pass with them again, since luck cures a step too."""
        clinic = self.clinic
        with self.trying(remedies):
            if not clinic.run_step():
                return None
            treated = clinic.run_last_good_batch()
        if clinic.run_step():
            return None
        if treated is not None and (usual := clinic.run_last_good_batch()) is not None:
            is_harmed = treated > usual + max(_SAME_LOSS * abs(usual), self.noise)
            if is_harmed or math.isinf(treated):
                return None
        with self.trying(remedies):
            return clinic.run_step(keep=True)
