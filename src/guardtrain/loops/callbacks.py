"""The public guards. Each is a guard that knows no framework, in a shell that makes it a Lightning callback too."""

from typing import Any

from lightning.pytorch import Callback

from guardtrain.core import guard as core
from guardtrain.diagnosis import guard as diagnosis
from guardtrain.errors import InputError
from guardtrain.guards import (
    blowup,
    divergence,
    drift,
    monitor,
    nonfinite,
    recovery,
    regression,
    spike,
    validation,
)
from guardtrain.guards.setup import guard as setup
from guardtrain.loops.lightning import Supervisor
from guardtrain.loops.session import DEFAULT_KINDS
from guardtrain.remedies import guard as remedies


class Guard(core.Guard, Callback):
    """Under Lightning it is a guard that is called first, so the first one brings the adapter along."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            Supervisor.join(trainer, after=self)

    def __getstate__(self) -> dict[str, Any]:
        """Lightning binds these two to its module."""
        return {
            name: value for name, value in super().__getstate__().items() if name not in ("log", "log_dict")
        }


class Detector(core.Detector, Guard):
    __doc__ = core.Detector.__doc__


class NonFiniteGuard(nonfinite.NonFiniteGuard, Guard):
    __doc__ = nonfinite.NonFiniteGuard.__doc__


class BlowupGuard(blowup.BlowupGuard, Guard):
    __doc__ = blowup.BlowupGuard.__doc__


class SpikeGuard(spike.SpikeGuard, Guard):
    __doc__ = spike.SpikeGuard.__doc__


class RegressionGuard(regression.RegressionGuard, Guard):
    __doc__ = regression.RegressionGuard.__doc__


class Recovery(recovery.Recovery, Guard):
    __doc__ = recovery.Recovery.__doc__


class Diagnosis(diagnosis.Diagnosis, Guard):
    __doc__ = diagnosis.Diagnosis.__doc__


class ValidationGuard(validation.ValidationGuard, Guard):
    __doc__ = validation.ValidationGuard.__doc__


class DriftGuard(drift.DriftGuard, Guard):
    __doc__ = drift.DriftGuard.__doc__


class SetupGuard(setup.SetupGuard, Guard):
    __doc__ = setup.SetupGuard.__doc__


class GradNormMonitor(monitor.GradNormMonitor, Guard):
    __doc__ = monitor.GradNormMonitor.__doc__


class DivergenceProbe(divergence.DivergenceProbe, Guard):
    __doc__ = divergence.DivergenceProbe.__doc__


class Remedies(remedies.Remedies, Guard):
    __doc__ = remedies.Remedies.__doc__


_SHELLS = {shell.__bases__[0]: shell for shell in Guard.__subclasses__()}
_KINDS = [_SHELLS[kind] for kind in DEFAULT_KINDS]


def default_guards(*own: Callback) -> list[Callback]:
    """The guards that suit any run, as a list for `Trainer(callbacks=...)` or for `guards=` in the other loops.

    With them, a step with a NaN is retried or skipped, damaged weights are rolled back, and a run that cannot
    be saved halts with a checkpoint. Each action is logged with its cause in `events.jsonl`. A healthy run
    is only observed, so it ends with the same weights as without them. The list has a new instance of each of these:

        NonFiniteGuard   finds NaN and infinity
        BlowupGuard      finds values that are finite but absurdly large
        SpikeGuard       logs a loss or a gradient norm far above its recent level
        RegressionGuard  reports a loss that has risen and stayed up
        Recovery         sets the budgets for retries, skips and rollbacks
        Diagnosis        finds the module and the cause of a failure
        ValidationGuard  logs NaN and bad losses in validation
        DriftGuard       warns of trends that tend to end in a failure
        SetupGuard       logs mistakes in the set-up
        GradNormMonitor  logs the loss, the learning rate and gradient norms

    `DivergenceProbe` needs a reference and `Remedies` changes the run, so you add those yourself.

    Example:
        guards = guardtrain.default_guards(guardtrain.SpikeGuard(window=200), guardtrain.Remedies())
        L.Trainer(max_steps=10, callbacks=guards).fit(model, loader)

    Args:
        *own: Your own instances. Each replaces the default of its class, or is added if there is none.

    Returns:
        The defaults that were not replaced, followed by `own`.
    """
    for guard in own:
        if not isinstance(guard, Callback):
            raise InputError(
                f"default_guards got {guard!r}. Pass each callback as an instance, in an argument of its own: "
                "default_guards(SpikeGuard(), probe)."
            )
    return [*(kind() for kind in _KINDS if not any(isinstance(guard, kind) for guard in own)), *own]
