"""Takes a finding up the ladder: decide, act, record."""

from typing import TYPE_CHECKING

from guardtrain.guards.base import Finding, Incident
from guardtrain.guards.measurement import Measurement
from guardtrain.guards.policy import Decision, Trouble
from guardtrain.guards.recovery import Recovery
from guardtrain.guards.wording import incident_message
from guardtrain.records.event import Event

if TYPE_CHECKING:
    from guardtrain.guards.supervisor import Supervisor


def open_incident(step: int, finding: Finding, measurement: Measurement) -> Incident:
    event = Event(
        step=step,
        kind=finding.kind,
        phase=finding.phase,
        where=finding.where,
        ranks=finding.ranks,
        cause="unknown" if finding.scope == "pass" else "state",
        message=finding.message,
        details=dict(finding.details),
    )
    return Incident(finding, measurement, event)


class Ladder:
    def __init__(self, supervisor: "Supervisor", recovery: Recovery) -> None:
        self._supervisor, self._examiner = supervisor, supervisor.examiner
        self._recovery, self._policy = recovery, recovery.policy

    def begin(self, step: int) -> None:
        """Refuse bad state, and take the first snapshot."""
        if finding := self._examiner.check_new_state():
            incident = open_incident(step, finding, self._examiner.measure_state())
            incident.event.phase = "init"
            advice = (
                "Resume from an earlier checkpoint." if step else "Check how it is initialised or loaded."
            )
            incident.event.message = incident_message(
                incident, f"It was there before the first step. {advice}"
            )
            self._supervisor.halt.ask(incident.event, save=False)
            self._supervisor.halt.carry_out()
        self._recovery.keep(step, force=True)

    def passed(self, step: int) -> None:
        self._policy.passed()
        self._recovery.keep(step)

    def retry(self, incident: Incident) -> Measurement | None:
        """Run the failed step again. If that cures it, the new gradients are in place."""
        step = incident.event.step
        if (
            incident.finding.scope != "pass"
            or not self._examiner.can_replay
            or not self._policy.allows("retry", step)
        ):
            return None
        measurement = self._examiner.try_same_batch(incident)
        if not incident.experiments["same batch"]:
            return None
        self._policy.retried(step)
        incident.event.cause = "transient"
        self._carry_out(incident, Decision("retry"))
        return measurement

    def climb(self, incident: Incident) -> None:
        """Act on a failure that no retry has cured. The event then says what was done."""
        finding = incident.finding
        incident.may_halt = self._policy.is_nearly_spent(incident.event.step)
        for guard in self._supervisor.guards:
            guard.investigate(incident)
        if finding.may_be_new_normal and self._policy.has_skipped_enough:
            self._examiner.try_last_good_batch(incident)
        trouble = Trouble(
            finding.scope,
            incident.event.where,
            finding.may_be_new_normal,
            weights_are_suspect=incident.experiments.get("last good batch") is False,
        )
        checkpoint = None if self._policy.snapshots else self._supervisor.checkpoints.latest_step()
        self._carry_out(incident, self._policy.decide(incident.event.step, trouble, checkpoint))

    def _carry_out(self, incident: Incident, decision: Decision) -> None:
        supervisor, event = self._supervisor, incident.event
        event.action, event.restored_step = decision.action, decision.restore
        for guard in supervisor.guards:
            guard.conclude(incident)
        reason = decision.reason
        is_healthy = incident.finding.scope != "state"
        if decision.restore is not None:
            is_healthy = self._restore(event, decision.restore)
            if not is_healthy:
                event.action, reason = "halt", "The saved state to go back to is damaged too."
        elif decision.action in ("skip", "halt") and self._examiner.passes:
            supervisor.meter.buffers.restore()
        event.message = incident_message(incident, reason)
        if event.action == "halt":
            supervisor.halt.ask(event, save=is_healthy)
        else:
            supervisor.recorder.event(event)

    def _restore(self, event: Event, step: int) -> bool:
        """Go back to `step`, or further if what comes back does not measure healthy."""
        policy = self._policy
        while True:
            self._recovery.restore(step)
            event.restored_step = step
            finding = self._examiner.check_new_state()
            if finding is None or finding.scope != "state":
                return True
            policy.snapshots = [kept for kept in policy.snapshots if kept < step]
            if not policy.snapshots:
                return False
            step = policy.snapshots[-1]
