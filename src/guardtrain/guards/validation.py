"""Logs trouble in validation: a NaN, with the module that made it, and a loss that has gone wrong.

The tests on the loss are in `numerics/validation.py`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from guardtrain.core import ranks
from guardtrain.core.events import name_of_origin, place
from guardtrain.core.guard import Guard, options
from guardtrain.core.measurement import Measurement
from guardtrain.core.origin import Origin
from guardtrain.core.passes import MicroBatch
from guardtrain.diagnosis.tracing import Tracer
from guardtrain.numerics import rng, shards
from guardtrain.numerics.norms import floats, peak, spell
from guardtrain.numerics.validation import ValidationLosses, losses_in
from guardtrain.records.event import Cause, Event

_NAN = "nonfinite: validation"

Validate = Callable[..., tuple[Any, Mapping[str, Any]]]
"""Runs a validation batch. It returns the step's output, and all that it returned or logged by name."""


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
    While a loss is far above its best, `health` in `summary.json` is `degraded`. After a round with a NaN, it is
    `suspect`.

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
        self.memory = ValidationLosses()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._batch: tuple[MicroBatch, Validate] | None = None
        """The batch to run again: this rank's first bad one, or else its last."""
        self._failure: _Failure | None = None
        self._bad_batches = 0
        yield

    def accept(self, measurement: Measurement) -> None:
        if measurement.loss is not None and math.isfinite(measurement.loss):
            self.memory.trained(measurement.loss)

    def adapt(self) -> None:
        self.forget()

    def watch_batch(self, validate: Validate, args: tuple[Any, ...], index: int, dataloader: int) -> Any:
        """The adapter calls this in place of `validate(*args)`, and gets its output."""
        recorded = MicroBatch.record(args if self.run.may_rerun else (), self.run.device)
        output, results = validate(*args)
        with self.run.shield(type(self).__name__):
            bad = _non_finite(results)
            self._bad_batches += bool(bad)
            if self._failure is None:
                self._batch = recorded, validate
                for name, tensor in list(bad.items())[:1]:
                    self._failure = _Failure(index, dataloader, name, peak(shards.local(tensor)))
        return output

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        self._report_nan()
        step, health = self.run.step(), self.run.health
        losses = losses_in(metrics)
        for name, loss in losses.items():
            is_part = name.rpartition("/")[0] in losses  # as val/loss/code is of val/loss
            verdict = self.memory.validated(name, step, loss, is_part)
            if verdict.is_worse:
                message = f"{name} is far above its best of step {verdict.since}. Keep a checkpoint from near there."
                health.open(name, message, max(verdict.since, self.memory.last_step) + 1, is_harm=True)
            else:
                health.close(name)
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
        self.memory.last_step = step

    def _report_nan(self) -> None:
        """If any rank has met a bad batch in this round, trace it and log one event."""
        batch, failure, bad_batches = self._batch, self._failure, self._bad_batches
        self._batch, self._failure, self._bad_batches = None, None, 0
        counts, have_batch = zip(*shards.gather((bad_batches, batch is not None)), strict=True)
        if not any(counts):
            if any(have_batch):
                self.run.health.close(_NAN)
            return
        repeats = None
        if batch and all(have_batch) and self.run.may_rerun:
            with ranks.together(self.run.shield, "Tracing a validation batch"):
                repeats = self._trace(*batch, failure)
        failures = {rank: each for rank, each in enumerate(shards.gather((failure, repeats))) if each[0]}
        first, repeats = next(iter(failures.values()))
        assert first is not None
        self._report_failure(first, list(failures), sum(counts), repeats)

    def _trace(self, recorded: MicroBatch, validate: Validate, failure: _Failure | None) -> bool:
        """Run the first bad batch again under the tracer, and return whether it fails again.

        A rank that had no bad batch runs its last one, since the pass may hold collectives.
        """
        run, args = self.run, recorded.fresh_args()
        tracer = Tracer(run.model.module, run.shield)
        with rng.forked(run.device), run.loop.rerunning("validation"), torch.no_grad():
            rng.restore(recorded.rng, run.device)
            with tracer.tracing(args[0]):
                bad = _non_finite(validate(*args)[1])
                tracer.end(list(bad.values()))
        if failure:
            failure.origin = tracer.origin
        return bool(bad)

    def _report_failure(
        self, failure: _Failure, bad_ranks: list[int], bad_batches: int, repeats: bool | None
    ) -> None:
        origin = failure.origin
        details = {"batch": failure.batch, "dataloader": failure.dataloader, "bad_batches": bad_batches}
        traced = {k: v for k, v in origin.details().items() if k != "micro_batch"} if origin else {}
        message = f"{spell(failure.value)} in {failure.name} at validation batch {failure.batch}"
        if origin:
            message += f", starting in {name_of_origin(origin, 'the validation step')}"
        message += f"{place(None, bad_ranks, traced)}."
        advice = "Check that batch, and what differs in eval mode."
        self.run.health.open(_NAN, f"{message} {advice}", self.run.step())
        message += f" Batches affected: {bad_batches}." * (bad_batches > 1)
        cause: Cause = "batch" if origin and origin.phase == "data" else "unknown"
        if repeats is False:  # the second run was uncompiled
            compiled = self.run.model.is_compiled()
            cause = "implementation" if compiled else "transient"
            message += " Passes uncompiled." if compiled else " Passes when run again."
        self.run.report(
            Event(
                step=self.run.step(),
                kind="nonfinite",
                phase="validation",
                where=origin.where if origin else None,
                ranks=bad_ranks,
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
