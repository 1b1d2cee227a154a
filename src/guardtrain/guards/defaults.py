"""The guards that suit any run."""

from lightning.pytorch import Callback

from guardtrain.guards.blowup import BlowupGuard
from guardtrain.guards.diagnosis import Diagnosis
from guardtrain.guards.drift import DriftGuard
from guardtrain.guards.monitor import GradNormMonitor
from guardtrain.guards.nonfinite import NonFiniteGuard
from guardtrain.guards.recovery import Recovery
from guardtrain.guards.spike import SpikeGuard
from guardtrain.guards.validation import ValidationGuard

_KINDS = (
    NonFiniteGuard,
    BlowupGuard,
    SpikeGuard,
    Recovery,
    Diagnosis,
    ValidationGuard,
    DriftGuard,
    GradNormMonitor,
)


def default_guards(*own: Callback) -> list[Callback]:
    """The callbacks for `Trainer(callbacks=...)`. Each of `own` replaces the default of its class, or is added."""
    return [*(kind() for kind in _KINDS if not any(isinstance(guard, kind) for guard in own)), *own]
