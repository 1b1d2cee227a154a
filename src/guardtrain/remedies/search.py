"""Finds the mildest remedies for modules with which a failed step passes, by running the step again with each.

That a step passes with a remedy is no proof, since a transient fault passes with anything. So the step must
pass with the remedy, fail without it, and pass with it again. The last good batch must also keep its loss, or
the remedy could be one that "cures" the step by breaking the model. All ranks search together.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from guardtrain.core.findings import Incident
from guardtrain.core.measurement import Measurement
from guardtrain.remedies.remedy import Case, Remedy
from guardtrain.remedies.trials import Trials

_LOSS_TOLERANCE = 0.1
"""The share by which a remedy may raise the last good batch's loss, since it may change rounding and dropout masks."""

Plan = list[tuple[Remedy, Incident]]
"""Remedies, each with the incident that it is for."""
Found = tuple[Plan, Measurement] | None


@dataclass
class Search:
    trials: Trials
    candidates: Callable[[Case], Iterator[Remedy]]
    trying: Callable[[Sequence[Remedy]], AbstractContextManager[None]]
    """Applies remedies for a while, on top of those that stay in force."""
    noise: float
    """How far the loss moves from step to step."""
    tried: list[Remedy] = field(default_factory=list)
    """Filled by the search, for the message of a halt."""

    def run(self, case: Case, budget: int, earlier: Plan | None = None) -> Found:
        """Find at most `budget` remedies that cure the step. If there are any, the cured step's gradients are
        in place.

        It tries single modules first, then several remedies together, and the whole model last. `earlier` has
        the remedies that are already known to be needed.
        """
        earlier, fitting = earlier or [], [each for each in self.candidates(case) if each.experiment]
        return (
            self._first_that_cures([each for each in fitting if each.target], case, earlier)
            or (
                self._with_hidden_fault(fitting, case, budget, earlier) if len(earlier) + 1 < budget else None
            )
            or self._first_that_cures([each for each in fitting if not each.target], case, earlier)
        )

    def _first_that_cures(self, remedies: list[Remedy], case: Case, earlier: Plan) -> Found:
        for remedy in remedies:
            self.tried.append(remedy)
            plan = [*earlier, (remedy, case.incident)]
            if measurement := self._test([each for each, _ in plan], plan[0][1]):
                return plan, measurement
        return None

    def _with_hidden_fault(self, remedies: list[Remedy], case: Case, budget: int, earlier: Plan) -> Found:
        """One fault can hide another. Apply the remedy that the diagnosis points to, and search for what fails then."""
        proved = next(
            (each for each in remedies if each.experiment and case.incident.experiments.get(each.experiment)),
            None,
        )
        if proved is None:
            return None
        plan = [*earlier, (proved, case.incident)]
        with self.trying([each for each, _ in plan]):
            remaining = self.trials.examine()
        if remaining is None or proved.should_have_prevented(hidden := replace(case, incident=remaining)):
            return None
        return self.run(replace(hidden, in_force=(*case.in_force, proved)), budget, plan)

    def _test(self, remedies: Sequence[Remedy], incident: Incident) -> Measurement | None:
        """The step's measurement with the remedies, if they pass the test at the top of this file."""
        trials = self.trials
        with self.trying(remedies):
            if not trials.run_step(incident):
                return None
            loss_with = trials.run_last_good_batch()
        if trials.run_step(incident):
            return None
        if loss_with is not None and (loss_without := trials.run_last_good_batch()) is not None:
            is_harmed = loss_with > loss_without + max(_LOSS_TOLERANCE * abs(loss_without), self.noise)
            if is_harmed or math.isinf(loss_with):
                return None
        with self.trying(remedies):
            return trials.run_step(incident, keep=True)
