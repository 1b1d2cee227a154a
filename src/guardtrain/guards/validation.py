"""Logs trouble in validation. Weights are checked before validation starts, so it rolls nothing back."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from guardtrain.diagnosis.origin import Origin
from guardtrain.diagnosis.tracing import Tracer
from guardtrain.engine.events import birthplace, place
from guardtrain.engine.findings import Incident
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import ValidationBatch
from guardtrain.guards.base import Guard, options
from guardtrain.numerics import shards
from guardtrain.numerics.norms import floats, peak, spell
from guardtrain.numerics.validation import ValidationLosses
from guardtrain.records.event import Cause, Event


@dataclass
class _Failure:
    batch: int
    dataloader: int
    name: str
    value: float
    origin: Origin | None = None


@options
class ValidationGuard(Guard):
    """Logs the first validation batch whose output or logged values are NaN, and where that was born.

    It also logs a validation loss that is far from training's, or far above its own best. It takes any metric
    with "loss" in its name for one.
    """

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._losses = ValidationLosses()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._batch: ValidationBatch | None = None
        """The first bad batch, or else the last."""
        self._failure: _Failure | None = None
        self._bad_batches = 0
        yield

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        if incident is None and measurement.loss is not None:
            self._losses.trained(measurement.loss)

    def started_over(self) -> None:
        self.forget()

    def after_validation_batch(self, batch: ValidationBatch, results: Mapping[str, Any]) -> None:
        bad = _bad(results)
        self._bad_batches += bool(bad)
        if self._failure is None:
            self._batch = batch
            for name, tensor in list(bad.items())[:1]:
                self._failure = _Failure(batch.index, batch.dataloader, name, peak(shards.local(tensor)))

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        self._look_for_nan()
        step = self.run.step()
        of_first_rank = shards.gather(metrics)[0]  # a metric that is not synced differs between ranks
        for name, loss in of_first_rank.items():
            if "loss" in name.lower() and math.isfinite(loss):
                is_part = name.rpartition("/")[0] in of_first_rank  # as val/loss/code is of val/loss
                verdict = self._losses.validated(name, step, loss, is_part)
                self.run.health.set(name, verdict.ailment)
                if verdict.news:
                    details = {"metric": name, "since": verdict.since}
                    self.run.report(
                        Event(
                            step=step,
                            kind="regression",
                            phase="validation",
                            message=verdict.news,
                            details=details,
                        )
                    )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._losses)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._losses = ValidationLosses(**copy.deepcopy(state_dict))

    def _look_for_nan(self) -> None:
        batch, failure, bad_batches = self._batch, self._failure, self._bad_batches
        self._batch, self._failure, self._bad_batches = None, None, 0
        counts = shards.gather((bad_batches, bool(batch and batch.again)))
        if not any(count for count, _ in counts):
            return
        repeats = None
        if batch and all(can_replay for _, can_replay in counts):
            with self.run.shield("Tracing a validation batch"):
                repeats = self._trace(batch, failure)
        failures = {rank: each for rank, each in enumerate(shards.gather((failure, repeats))) if each[0]}
        first, repeats = next(iter(failures.values()))
        assert first is not None
        self._report(first, list(failures), sum(count for count, _ in counts), repeats)

    def _trace(self, batch: ValidationBatch, failure: _Failure | None) -> bool:
        """Run the first bad batch again, and say if it fails again. A rank that had none joins in with its last."""
        assert batch.again is not None
        tracer = Tracer(self.run.model().module, self.run.shield)
        with batch.again() as (inputs, run), tracer.tracing(inputs):
            bad = _bad(run())
            tracer.end(list(bad.values()))
        if failure:
            failure.origin = tracer.origin
        return bool(bad)

    def _report(self, failure: _Failure, ranks: list[int], bad_batches: int, repeats: bool | None) -> None:
        origin = failure.origin
        details = {"batch": failure.batch, "dataloader": failure.dataloader, "bad_batches": bad_batches}
        traced = {k: v for k, v in origin.details().items() if k != "micro_batch"} if origin else {}
        message = f"{spell(failure.value)} in {failure.name} at validation batch {failure.batch}"
        if origin:
            message += f", born in {birthplace(origin, 'the validation step')}"
        message += f"{place(None, ranks, traced)}. Batches affected: {bad_batches}. Nothing is rolled back."
        if origin and origin.phase == "forward":
            message += " To check the device, run: guardtrain doctor"
        cause: Cause = "batch" if origin and origin.phase == "data" else "unknown"
        if repeats is False:  # the second run was uncompiled
            compiled = self.run.model().is_compiled()
            cause = "implementation" if compiled else "transient"
            message += " Passes uncompiled." if compiled else " Passes when run again."
        self.run.report(
            Event(
                step=self.run.step(),
                kind="nonfinite",
                phase="validation",
                where=origin.where if origin else None,
                ranks=ranks,
                cause=cause,
                message=message,
                details=details | traced,
            )
        )


def _bad(results: Mapping[str, Any]) -> dict[str, Tensor]:
    bad = {}
    for name, result in results.items():
        for tensor in floats(torch.tensor(result) if isinstance(result, float) else result):
            value = peak(shards.local(tensor))
            # Masked logits and log-probabilities hold infinities by design. A scalar does not.
            if math.isnan(value) or (math.isinf(value) and tensor.numel() == 1):
                bad[name] = tensor
    return bad
