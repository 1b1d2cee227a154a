"""Finds NaN and infinity in the loss, the gradients and everything that is state."""

import math

from guardtrain.engine.detection import first_beyond
from guardtrain.engine.findings import Finding
from guardtrain.engine.measurement import Measurement
from guardtrain.guards.base import Detector


class NonFiniteGuard(Detector):
    """Finds NaN and infinity in the loss, gradients, weights, optimizer state, buffers and hyperparameters.

    A bad loss or gradient is retried and then skipped, and bad state is rolled back, within the budgets of
    `Recovery`. Its events have the kind `nonfinite`. It has no options. Every guard that can roll back adds this
    one if it is missing, because a snapshot must be known to be sound.

    Example:
        L.Trainer(max_steps=10, callbacks=[guardtrain.NonFiniteGuard()]).fit(model, loader)

    Limits:
        - A buffer or frozen weight that holds values of 1e9 or more when first seen is taken to be a mask. Only
          NaN counts in it.
        - Damage that is only in the optimizer's state may be found up to three steps late. It is always found
          before a snapshot, a save or a validation.
    """

    checks_state = True

    def check(self, measurement: Measurement) -> Finding | None:
        return first_beyond(measurement, math.inf)
