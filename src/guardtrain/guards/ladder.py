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
        self._supervisor, self._recovery, self._policy = supervisor, recovery, recovery.policy

    def retry(self, incident: Incident) -> Measurement | None:
        """Run the failed step again. If that cures it, the new gradients are in place."""
        supervisor, step = self._supervisor, incident.event.step
        if incident.finding.scope != "pass" or not supervisor.can_replay or not self._policy.allows("retry", step):
            return None
        measurement = supervisor.replay(supervisor.passes, "retry")
        incident.experiments["same batch"] = cured = supervisor.detect(measurement) is None
        if not cured:
            return None
        self._policy.retried(step)
        incident.event.cause = "transient"
        self._carry_out(incident, Decision("retry"))
        return measurement

    def climb(self, incident: Incident) -> None:
        """Act on a failure that no retry has cured. The event then says what was done."""
        supervisor, finding = self._supervisor, incident.finding
        for guard in supervisor.guards:
            guard.investigate(incident)
        if finding.may_be_new_normal and self._policy.has_skipped_enough:
            supervisor.try_last_good_batch(incident)
        trouble = Trouble(
            finding.scope,
            incident.event.where,
            finding.may_be_new_normal,
            weights_are_suspect=incident.experiments.get("last good batch") is False,
        )
        checkpoint = None if self._policy.snapshots else supervisor.checkpoints.latest_step()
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
        elif decision.action in ("skip", "halt") and supervisor.passes:
            supervisor.meter.buffers.restore()
        event.message = incident_message(incident, reason)
        if event.action == "halt":
            supervisor.halt_soon(event, save=is_healthy)
        else:
            supervisor.recorder.event(event)

    def _restore(self, event: Event, step: int) -> bool:
        """Go back to `step`, or further if what comes back does not measure healthy."""
        supervisor, policy = self._supervisor, self._policy
        while True:
            self._recovery.restore(step)
            event.restored_step = step
            if supervisor.state_is_sound():
                return True
            policy.snapshots = [kept for kept in policy.snapshots if kept < step]
            if not policy.snapshots:
                return False
            step = policy.snapshots[-1]
