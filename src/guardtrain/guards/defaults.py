"""The guards that suit any run."""

from lightning.pytorch import Callback

from guardtrain.errors import InputError
from guardtrain.guards.blowup import BlowupGuard
from guardtrain.guards.diagnosis import Diagnosis
from guardtrain.guards.drift import DriftGuard
from guardtrain.guards.monitor import GradNormMonitor
from guardtrain.guards.nonfinite import NonFiniteGuard
from guardtrain.guards.recovery import Recovery
from guardtrain.guards.regression import RegressionGuard
from guardtrain.guards.setup.guard import SetupGuard
from guardtrain.guards.spike import SpikeGuard
from guardtrain.guards.validation import ValidationGuard

_KINDS = (
    NonFiniteGuard,
    BlowupGuard,
    SpikeGuard,
    RegressionGuard,
    Recovery,
    Diagnosis,
    ValidationGuard,
    DriftGuard,
    SetupGuard,
    GradNormMonitor,
)


def default_guards(*own: Callback) -> list[Callback]:
    """The guards that suit any run, as a list for `Trainer(callbacks=...)` or for `guards=` in the other loops.

    With them, a step with a NaN is retried or skipped, damaged weights are rolled back, and a run that cannot
    be saved halts with a checkpoint. Each action is logged with its cause in `events.jsonl`. A healthy run
    ends with the same weights as it would without them. The list has a new instance of each of these:

        NonFiniteGuard   finds NaN and infinity
        BlowupGuard      finds values that are finite but absurdly large
        SpikeGuard       finds a loss or a gradient norm far above its recent level
        RegressionGuard  finds a model that has got worse and stayed so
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
