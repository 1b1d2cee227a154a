"""Logs trouble in validation: a NaN, with the module that made it, and a loss that has gone wrong.

The tests on the loss are in `numerics/validation.py`.
"""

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
from guardtrain.engine.events import name_of_origin, place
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
    """The first non-finite result that one rank met in a round of validation."""

    batch: int
    dataloader: int
    name: str
    value: float
    origin: Origin | None = None


@options
class ValidationGuard(Guard):
    """Logs a NaN in validation with the module that made it, and a validation loss that has gone wrong.

    It looks at what each validation step returns and logs. After a round of validation, it runs the first
    batch that had a NaN again to trace it, and logs one event of the kind `nonfinite`.

    Every metric with "loss" in its name is taken for a loss. It logs an event of the kind `regression` the
    first time that one is far above its own best, and the first time that one is far from the training loss.
    While a loss is far above its best, `health` in `summary.json` is `degraded`.

    It takes no arguments, and is one of `default_guards()`.

    Example:
        trainer = L.Trainer(max_epochs=1, callbacks=[guardtrain.ValidationGuard()])
        trainer.fit(model, loader, val_dataloaders=loader)

    Limits:
        - It never rolls back. The other guards check the weights before validation starts, so a NaN here
          comes from the data or from eval mode.
        - It watches validation during training, and not a separate `trainer.validate`. A `GuardedLoop` has no
          validation for it to see.
        - An infinity counts only in a scalar, since masked logits hold infinities by design.
    """

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._losses = ValidationLosses()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._batch: ValidationBatch | None = None
        """The batch to run again: this rank's first bad one, or else its last."""
        self._failure: _Failure | None = None
        self._bad_batches = 0
        yield

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        if incident is None and measurement.loss is not None:
            self._losses.trained(measurement.loss)

    def started_over(self) -> None:
        self.forget()

    def after_validation_batch(self, batch: ValidationBatch, results: Mapping[str, Any]) -> None:
        bad = _non_finite(results)
        self._bad_batches += bool(bad)
        if self._failure is None:
            self._batch = batch
            if bad:
                name, tensor = next(iter(bad.items()))
                self._failure = _Failure(batch.index, batch.dataloader, name, peak(shards.local(tensor)))

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        self._report_nan()
        of_first_rank = shards.gather(metrics)[0]  # a metric that is not synced differs between ranks
        for name, loss in of_first_rank.items():
            if "loss" in name.lower() and math.isfinite(loss):
                is_part = name.rpartition("/")[0] in of_first_rank  # as val/loss/code is of val/loss
                self._judge_loss(name, loss, is_part)

    def _judge_loss(self, name: str, loss: float, is_part: bool) -> None:
        step = self.run.step()
        verdict = self._losses.validated(name, step, loss, is_part)
        self.run.health.set(name, verdict.ailment)
        if verdict.news:
            details = {"metric": name, "since": verdict.since}
            self.run.report(
                Event(step=step, kind="regression", phase="validation", message=verdict.news, details=details)
            )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._losses)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._losses = ValidationLosses(**copy.deepcopy(state_dict))

    def _report_nan(self) -> None:
        """If any rank has met a bad batch in this round, trace it and log one event."""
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
        self._report_failure(first, list(failures), sum(count for count, _ in counts), repeats)

    def _trace(self, batch: ValidationBatch, failure: _Failure | None) -> bool:
        """Run the first bad batch again under the tracer, and return whether it fails again.

        A rank that had no bad batch runs its last one, since the pass may hold collectives.
        """
        assert batch.again is not None
        tracer = Tracer(self.run.model().module, self.run.shield)
        with batch.again() as (inputs, run), tracer.tracing(inputs):
            bad = _non_finite(run())
            tracer.end(list(bad.values()))
        if failure:
            failure.origin = tracer.origin
        return bool(bad)

    def _report_failure(
        self, failure: _Failure, ranks: list[int], bad_batches: int, repeats: bool | None
    ) -> None:
        origin = failure.origin
        details = {"batch": failure.batch, "dataloader": failure.dataloader, "bad_batches": bad_batches}
        traced = {k: v for k, v in origin.details().items() if k != "micro_batch"} if origin else {}
        message = f"{spell(failure.value)} in {failure.name} at validation batch {failure.batch}"
        if origin:
            message += f", starting in {name_of_origin(origin, 'the validation step')}"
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


def _non_finite(results: Mapping[str, Any]) -> dict[str, Tensor]:
    bad = {}
    for name, result in results.items():
        for tensor in floats(torch.tensor(result) if isinstance(result, float) else result):
            value = peak(shards.local(tensor))
            # Masked logits and log-probabilities hold infinities by design. A scalar does not.
            if math.isnan(value) or (math.isinf(value) and tensor.numel() == 1):
                bad[name] = tensor
    return bad
