"""Keeps a training run alive through NaNs, and says why it broke.

The names below are the public interface. They load on first use, so that the command line starts
without torch. This file imports nothing at all, because under `python -m` it runs while the working folder is
still first on the path.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from guardtrain.engine.findings import Finding as Finding
    from guardtrain.engine.halt import GuardHalt as GuardHalt
    from guardtrain.faults.fault import Fault as Fault
    from guardtrain.guards.base import Detector as Detector
    from guardtrain.guards.blowup import BlowupGuard as BlowupGuard
    from guardtrain.guards.defaults import default_guards as default_guards
    from guardtrain.guards.diagnosis import Diagnosis as Diagnosis
    from guardtrain.guards.divergence import DivergenceProbe as DivergenceProbe
    from guardtrain.guards.drift import DriftGuard as DriftGuard
    from guardtrain.guards.monitor import GradNormMonitor as GradNormMonitor
    from guardtrain.guards.nonfinite import NonFiniteGuard as NonFiniteGuard
    from guardtrain.guards.recovery import Recovery as Recovery
    from guardtrain.guards.regression import RegressionGuard as RegressionGuard
    from guardtrain.guards.remedies.guard import Remedies as Remedies
    from guardtrain.guards.setup.guard import SetupGuard as SetupGuard
    from guardtrain.guards.spike import SpikeGuard as SpikeGuard
    from guardtrain.guards.validation import ValidationGuard as ValidationGuard
    from guardtrain.loops.huggingface import guard_hf_trainer as guard_hf_trainer
    from guardtrain.loops.plain import GuardedLoop as GuardedLoop
    from guardtrain.loops.replay import replay as replay
    from guardtrain.parity.check import check_parity as check_parity

_HOMES = {
    "BlowupGuard": "guards.blowup",
    "Detector": "guards.base",
    "Diagnosis": "guards.diagnosis",
    "DivergenceProbe": "guards.divergence",
    "DriftGuard": "guards.drift",
    "Fault": "faults.fault",
    "Finding": "engine.findings",
    "GradNormMonitor": "guards.monitor",
    "GuardHalt": "engine.halt",
    "GuardedLoop": "loops.plain",
    "NonFiniteGuard": "guards.nonfinite",
    "Recovery": "guards.recovery",
    "RegressionGuard": "guards.regression",
    "Remedies": "guards.remedies.guard",
    "SetupGuard": "guards.setup.guard",
    "SpikeGuard": "guards.spike",
    "ValidationGuard": "guards.validation",
    "check_parity": "parity.check",
    "default_guards": "guards.defaults",
    "guard_hf_trainer": "loops.huggingface",
    "replay": "loops.replay",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> "Any":
    if name not in _HOMES:
        raise AttributeError(f"module 'guardtrain' has no attribute {name!r}")
    import importlib

    from guardtrain.compat.versions import moved_name

    try:
        return getattr(importlib.import_module(f"guardtrain.{_HOMES[name]}"), name)
    except (AttributeError, ImportError) as error:
        if moved := moved_name(error):
            raise ImportError(moved) from error
        raise


def __dir__() -> list[str]:
    return __all__
