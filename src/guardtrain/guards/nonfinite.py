"""Finds NaN and infinity in all that an update would take in or leave behind."""

from dataclasses import replace

from guardtrain.core.detection import bad_loss, first_beyond
from guardtrain.core.findings import Finding, Incident
from guardtrain.core.guard import Guard
from guardtrain.core.measurement import Measurement


class NonFiniteGuard(Guard):
    """Finds NaN and infinity in gradients, trained weights, optimizer state, running statistics and hyperparameters.

    A bad gradient is retried and then skipped, and bad state is rolled back, within the budgets of `Recovery`. A
    NaN loss whose gradients are sound does no harm, so that step is logged and applied. The events have the kind
    `nonfinite`. It has no options. Every guard that can roll back adds this one if it is missing, because a
    snapshot must be known to be sound.

    Example:
        L.Trainer(max_steps=10, callbacks=[guardtrain.NonFiniteGuard()]).fit(model, loader)

    Limits:
        - Your own buffers and frozen weights may hold anything. They are rolled back only if a step fails with them.
    """

    needs_recovery = True

    def check(self, measurement: Measurement) -> Finding | None:
        found, in_loss = first_beyond(measurement), bad_loss(measurement)
        if found or not in_loss:
            return found
        if measurement.ranks_beyond("raised", 1):
            return in_loss
        return replace(in_loss, scope="log")

    def explain(self, incident: Incident) -> Incident:
        if incident.finding.kind != "nonfinite" or incident.has_failed or incident.cured or incident.is_users:
            return incident
        if incident.origin:
            return incident.noting("The gradients are sound.")
        return incident.noting(
            "The gradients are sound. The likely cause is a micro-batch whose targets are all ignored, so that its "
            "mean is 0/0."
        )
