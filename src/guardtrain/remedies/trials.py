"""The reruns that remedies need: of a failed step with a remedy, and of a step that has passed on earlier weights.

All ranks call these methods together.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from guardtrain.compat import pytorch
from guardtrain.core.copies import Snapshot
from guardtrain.core.detection import locate
from guardtrain.core.findings import Incident
from guardtrain.core.guard import Run
from guardtrain.core.incidents import Handler
from guardtrain.core.loop import Pass, Purpose
from guardtrain.core.measurement import Measurement
from guardtrain.core.passes import MicroBatch
from guardtrain.guards.divergence import DivergenceProbe
from guardtrain.numerics import shards
from guardtrain.numerics.buffers import Buffers
from guardtrain.numerics.norms import is_dense


def probes_of(run: Run) -> list[DivergenceProbe]:
    return [guard for guard in run.guards if isinstance(guard, DivergenceProbe)]


def divergence_in(run: Run, measurement: Measurement) -> Incident | None:
    """Whether a probe has found that the latest passes were computed wrongly, although their numbers look sound."""
    return next(filter(None, [probe.latest_divergence(measurement) for probe in probes_of(run)]), None)


class Trials:
    def __init__(self, run: Run, handler: Handler) -> None:
        assert run.snapshots
        self._run, self._snapshots, self._handler, self.passes = run, run.snapshots, handler, handler.passes

    def can_go_back(self) -> bool:
        return bool(self._snapshots.steps(far=True))

    # A step that has failed, with whatever remedies are in force at the moment

    def run_step(self, incident: Incident, keep: bool = False) -> Measurement | None:
        """None if it fails. With `keep`, its gradients and logged values are meant to be the step's."""
        is_divergence = incident.finding.kind == "divergence"  # a probe looks at retries
        purpose: Purpose = "retry" if keep or is_divergence else "experiment"
        rerun = self.passes.rerun(
            self.passes.current, purpose, suspect=None if is_divergence else incident.where
        )
        if rerun is None or rerun.failure or (is_divergence and divergence_in(self._run, rerun.measurement)):
            return None
        return rerun.measurement

    def run_last_good_batch(self) -> float | None:
        """Its loss, which is infinite if it fails. None if no step has been good yet."""
        if not self.passes.last_good:
            return None
        rerun = self.passes.rerun(self.passes.last_good)
        return rerun.measurement.loss if rerun and not rerun.failure else math.inf

    def examine(self) -> Incident | None:
        """Find out anew what is wrong with the step, if anything."""
        rerun = self.passes.rerun(self.passes.current)
        if rerun is None or rerun.failure is None:
            return None
        finding = locate(rerun.failure.finding, self._run.state)
        return self._handler.diagnose(replace(rerun.failure, finding=finding), thorough=True)

    def passes_on_earlier_weights(self) -> bool:
        steps = self._snapshots.steps()
        snapshot = self._snapshots.get(steps[0]) if steps and self.passes.can_rerun else None
        if snapshot is None:
            return False
        with snapshot.swapped_in(everything=True):
            rerun = self.passes.rerun(self.passes.current)
        return rerun is not None and not rerun.failure

    # A step that has passed, and must go on as it was

    def run(
        self, batch: Sequence[MicroBatch], under: Callable[[Pass], AbstractContextManager[object]]
    ) -> None:
        if batch and self.passes.can_rerun:
            with self.keeping_step():
                self.passes.rerun(batch, under=under)

    def gain_of_earlier_weights(self, step: int, now: Measurement) -> float | None:
        """How much lower this step's loss is with the trained weights from before `step`.

        None if that cannot be tried, or if the user has pruned weights since, and so meant to give that up.
        """
        steps = self._snapshots.steps(step) or self._snapshots.steps(step, far=True)
        snapshot = self._snapshots.get(steps[-1]) if steps and self.passes.can_rerun else None
        if snapshot is None or any(shards.gather(_has_new_zeros(snapshot))):
            return None
        with self.keeping_step(), snapshot.swapped_in(everything=False):
            then = self.passes.rerun(self.passes.current)
        if then is None or then.measurement.loss is None or now.loss is None:
            return None
        return now.loss - then.measurement.loss

    @contextmanager
    def keeping_step(self) -> Iterator[ExitStack]:
        """Afterwards, put back the step's gradients, buffers and attributes. To keep the new ones, empty the stack."""
        model, scaler = self._run.model, self._run.loop.scaler
        with ExitStack() as undo:
            buffers = Buffers(model.module)
            buffers.save()
            undo.callback(buffers.restore)
            for module in model.module.modules():
                undo.callback(vars(module).update, dict(vars(module)))
            if scaler is not None:
                undo.callback(pytorch.remember_step(scaler))
            for weight in model.parameters.values():
                _keep_gradient(weight, undo)
            yield undo


def _has_new_zeros(snapshot: Snapshot) -> bool:
    return any(
        int(then.count_nonzero()) - int(shards.local(now).count_nonzero()) > then.numel() / 100
        for now, then in snapshot.weights()
    )


def _keep_gradient(weight: Tensor, undo: ExitStack) -> None:
    """The copy is on the host, so that a device never holds two sets of gradients."""
    grad = weight.grad
    if grad is not None and is_dense(grad) and not grad.requires_grad:
        undo.callback(_restore_gradient, weight, shards.local(grad).to("cpu", copy=True))
    else:
        undo.callback(setattr, weight, "grad", grad)
        weight.grad = None


@torch.no_grad()
def _restore_gradient(weight: Tensor, saved: Tensor) -> None:
    if weight.grad is None or not is_dense(weight.grad):
        weight.grad = torch.empty_like(weight, dtype=saved.dtype)
    shards.local(weight.grad).copy_(saved)
