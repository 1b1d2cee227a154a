"""Holds SLURM's requeue signal back until the step has ended on all ranks.

Lightning saves inside its signal handler, wherever each rank happens to be. That may be halfway through
an update, or in another collective than the one that the other ranks wait in.
"""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from guardtrain.compat.lightning import cluster_environment
from guardtrain.core.guard import Guard
from guardtrain.core.measurement import Measurement


class DeferredRequeue(Guard):
    """The signal travels with the step's measurement, so one rank's is enough for all."""

    def __init__(self, trainer: Trainer, number: int, handler: Callable[..., Any]) -> None:
        self._trainer, self._number, self._handler = trainer, number, handler
        self._is_received = self._is_agreed = False

    @classmethod
    def where_needed(cls, trainer: Trainer) -> list["DeferredRequeue"]:
        cluster = cluster_environment(trainer)
        if (
            not isinstance(cluster, SLURMEnvironment)
            or not cluster.auto_requeue
            or not cluster.requeue_signal
        ):
            return []
        handler = signal.getsignal(cluster.requeue_signal)
        can_replace = callable(handler) and threading.current_thread() is threading.main_thread()
        return [cls(trainer, cluster.requeue_signal, handler)] if can_replace else []  # type: ignore[arg-type]

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Lightning puts the old handlers back when the fit ends."""
        signal.signal(self._number, self._receive)
        yield

    def _receive(self, number: int, frame: Any) -> None:
        trainer = self._trainer
        # In a lone rank's validation nothing changes, and there is nobody to wait for.
        if trainer.world_size == 1 and trainer.validating:
            self._handler(number, frame)
        else:
            self._is_received = True

    def signals(self, pl_module: LightningModule) -> Mapping[str, float]:
        return {"requeue": float(self._is_received)}

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        self._is_agreed = measurement.signals["requeue"] > 0

    def carry_out(self) -> None:
        """Call between steps."""
        if self._is_agreed:
            self._handler(self._number, None)
            self._is_received = self._is_agreed = False
