"""Logs a NaN in validation. Weights are checked before validation starts, so it rolls nothing back."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from guardtrain.guards.base import Guard, options
from guardtrain.guards.passes import Pass, off_the_record, replaced
from guardtrain.guards.wording import birthplace, place
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import is_compiled
from guardtrain.numerics.norms import floats, peak, spell
from guardtrain.numerics.origin import Origin
from guardtrain.numerics.tracing import Tracer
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
    """Watches what `validation_step` returns and what it gives to `self.log`."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        strategy = self.supervisor.trainer.strategy
        self._validation_step = strategy.validation_step
        self._pass: Pass | None = None
        self._failure: _Failure | None = None
        self._bad_batches = 0
        self._position = (0, 0)
        self._logged: dict[str, Any] = {}
        self._log = torch.compiler.disable(partial(self._note, self.supervisor.trainer.lightning_module.log))
        with replaced(strategy, "validation_step", self._watch):
            yield

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._position = (batch_idx, dataloader_idx)

    def _note(self, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._logged[name] = getattr(value, "_forward_cache", value)  # a torchmetric's value for this batch
        log(name, value, *args, **kwargs)

    def _run(self, args: tuple[Any, ...]) -> tuple[Any, dict[str, Tensor]]:
        """The step's output, and those of its results that are bad."""
        self._logged = {}
        with replaced(self.supervisor.trainer.lightning_module, "log", self._log):
            output = self._validation_step(*args)
        bad = {}
        for name, result in (self._logged | {"the output": output}).items():
            for tensor in floats(torch.tensor(result) if isinstance(result, float) else result):
                value = peak(shards.local(tensor))
                # Masked logits and log-probabilities hold infinities by design. A scalar does not.
                if math.isnan(value) or (math.isinf(value) and tensor.numel() == 1):
                    bad[name] = tensor
        return output, bad

    def _watch(self, *args: Any) -> Any:
        if self._failure is None:
            self._pass = Pass.record(args, self.supervisor.device)
        output, bad = self._run(args)
        self._bad_batches += bool(bad)
        if bad and self._failure is None:
            name, tensor = next(iter(bad.items()))
            self._failure = _Failure(*self._position, name, peak(shards.local(tensor)))
        return output

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        counts = shards.gather((self._bad_batches, self._pass is not None))
        if any(count for count, _ in counts):
            repeats = (
                self._trace()
                if self.supervisor.examiner.can_replay and all(ran for _, ran in counts)
                else None
            )
            failures = {rank: f for rank, f in enumerate(shards.gather((self._failure, repeats))) if f[0]}
            first, repeats = next(iter(failures.values()))
            assert first is not None
            self._report(first, list(failures), sum(count for count, _ in counts), repeats)
        self._pass, self._failure, self._bad_batches = None, None, 0

    def _trace(self) -> bool:
        """Run the first bad batch again, instrumented. A rank that had none joins in with its last."""
        assert self._pass is not None
        supervisor = self.supervisor
        tracer = Tracer(supervisor.trainer.lightning_module)
        with off_the_record(supervisor.trainer, "validation_step") as results, torch.no_grad():
            args = self._pass.rewind(supervisor.device)
            results.batch = args[0]
            tracer.begin(args[0])
            with tracer.tracing():
                bad = self._run(args)[1]
                tracer.end(list(bad.values()))
        if self._failure:
            self._failure.origin = tracer.origin
        return bool(bad)

    def _report(self, failure: _Failure, ranks: list[int], bad_batches: int, repeats: bool | None) -> None:
        origin = failure.origin
        details = {"batch": failure.batch, "dataloader": failure.dataloader, "bad_batches": bad_batches}
        traced = {k: v for k, v in origin.details().items() if k != "micro_batch"} if origin else {}
        message = f"{spell(failure.value)} in {failure.name} at validation batch {failure.batch}"
        if origin:
            message += f", born in {birthplace(origin, 'validation_step')}"
        message += f"{place(None, ranks, traced)}. Batches affected: {bad_batches}. Nothing is rolled back."
        if origin and origin.phase == "forward":
            message += " To check the device, run: guardtrain doctor"
        cause: Cause = "batch" if origin and origin.phase == "data" else "unknown"
        if repeats is False:  # the second run was uncompiled
            compiled = is_compiled(self.supervisor.trainer.lightning_module)
            cause = "implementation" if compiled else "transient"
            message += " Passes uncompiled." if compiled else " Passes when run again."
        self.supervisor.recorder.event(
            Event(
                step=self.supervisor.trainer.global_step,
                kind="nonfinite",
                phase="validation",
                where=origin.where if origin else None,
                ranks=ranks,
                cause=cause,
                message=message,
                details=details | traced,
            )
        )
