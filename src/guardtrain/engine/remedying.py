"""Offers an incident to the guards that have remedies, before the policy decides, and runs their trials.

`RemedyTrials`, in `watcher.py`, describes the trials. All ranks call these methods together.
"""

from dataclasses import replace

from guardtrain.engine.detection import detect
from guardtrain.engine.findings import Divergence, Incident
from guardtrain.engine.halt import Halt
from guardtrain.engine.loop import Loop, Purpose
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.passes import Passes
from guardtrain.engine.rollback import SavedStates
from guardtrain.engine.watcher import Watchers


class Remedying:
    def __init__(
        self, loop: Loop, passes: Passes, watchers: Watchers, halt: Halt, saved: SavedStates
    ) -> None:
        self._loop, self._passes, self._watchers, self._halt = loop, passes, watchers, halt
        self._saved = saved
        self._is_for_divergence = False

    def seek(self, incident: Incident, halts: bool) -> Incident:
        """The incident with its `cure` if there is one. If there is none and it `halts`, with `advice`."""
        self._is_for_divergence = isinstance(incident.finding, Divergence)
        # No remedy is sought behind the back of a guard that has asked to stop for another reason.
        if not self._halt.is_asked or (self._is_for_divergence and self._halt.is_about("divergence")):
            incident = self._watchers.refine("find_remedy", incident, halts, self)
        if incident.cured:
            self._halt.call_off()
            self._watchers.call("after_cure", incident.cured)
        if halts and not incident.cure:
            return replace(
                incident, advice=" ".join(filter(None, self._watchers.call("advise", incident, self)))
            )
        return incident

    def answer_divergence(self, measurement: Measurement) -> Incident | None:
        """A step that the detectors pass may still be computed wrongly. Without a cure it is left as it is."""
        for finding in filter(None, self._watchers.call("latest_divergence")):
            with self._passes.aside() as aside:
                incident = self.seek(Incident(measurement.step, finding, measurement), self._halt.is_asked)
                if incident.cure:
                    aside.undo.pop_all()
                    return incident
            self._halt.add(incident.advice)
        return None

    # The methods of `RemedyTrials`

    @property
    def can_replay(self) -> bool:
        return self._passes.can_replay and bool(self._passes.current)

    def can_go_back(self) -> bool:
        saved = self._saved
        return (
            bool(saved.policy.snapshots or saved.on_disk) or self._loop.checkpoints.latest_step() is not None
        )

    def run_step(self, keep: bool = False) -> Measurement | None:
        # A probe looks at retries.
        purpose: Purpose = "retry" if keep or self._is_for_divergence else "experiment"
        passed, measurement = self._passes.attempt(self._passes.current, purpose)
        if passed and self._is_for_divergence and any(self._watchers.call("latest_divergence")):
            return None
        return measurement if passed else None

    def run_last_good_batch(self) -> float | None:
        if not self._passes.last_good:
            return None
        passed, measurement = self._passes.attempt(self._passes.last_good, "experiment")
        return measurement.loss if passed and measurement else float("inf")

    def examine(self) -> Incident | None:
        passes = self._passes
        _, measurement = passes.attempt(passes.current, "experiment")
        finding = measurement and detect(self._watchers.detectors, measurement)
        if not measurement or not finding:
            return None
        incident = Incident(measurement.step, passes.locate(finding, measurement), measurement)
        return self._watchers.refine("investigate", replace(incident, may_halt=True), passes)

    def passes_on_earlier_weights(self) -> bool:
        steps = self._saved.policy.snapshots
        if not steps or not self.can_replay:
            return False
        with self._saved.taken[steps[0]].swapped_in(everything=True):
            return bool(self._passes.attempt(self._passes.current, "experiment")[0])
