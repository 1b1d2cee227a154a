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
    """The guards that suit any run, for `Trainer(callbacks=...)` or `guards=`.

    Each of `own` replaces the default of its class, or is added.
    """
    for guard in own:
        if not isinstance(guard, Callback):
            raise InputError(
                f"default_guards got {guard!r}. Pass each callback as an instance, in an argument of its own: "
                "default_guards(SpikeGuard(), probe)."
            )
    return [*(kind() for kind in _KINDS if not any(isinstance(guard, kind) for guard in own)), *own]
