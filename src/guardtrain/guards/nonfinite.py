"""Finds NaN and infinity in the loss, the gradients and everything that is state."""

import math

from guardtrain.engine.detection import first_beyond
from guardtrain.engine.findings import Finding
from guardtrain.engine.measurement import Measurement
from guardtrain.guards.base import Detector


class NonFiniteGuard(Detector):
    """Finds NaN and infinity. Every guard that recovers brings this one along, since it verifies the snapshots."""

    checks_state = True

    def check(self, measurement: Measurement) -> Finding | None:
        return first_beyond(measurement, math.inf)
