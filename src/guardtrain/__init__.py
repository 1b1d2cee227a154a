"""Keeps a training run alive through NaNs, and says why it broke.

The names below are the public interface. They load on first use, so that the command line starts
without torch. This file imports nothing at all, because under `python -m` it runs while the working folder is
still first on the path.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from guardtrain.auditing.run import audit as audit
    from guardtrain.core.findings import Finding as Finding
    from guardtrain.core.halt import GuardHalt as GuardHalt
    from guardtrain.faults.fault import Fault as Fault
    from guardtrain.loops.callbacks import BlowupGuard as BlowupGuard
    from guardtrain.loops.callbacks import Detector as Detector
    from guardtrain.loops.callbacks import Diagnosis as Diagnosis
    from guardtrain.loops.callbacks import DivergenceProbe as DivergenceProbe
    from guardtrain.loops.callbacks import DriftGuard as DriftGuard
    from guardtrain.loops.callbacks import GradNormMonitor as GradNormMonitor
    from guardtrain.loops.callbacks import NonFiniteGuard as NonFiniteGuard
    from guardtrain.loops.callbacks import Recovery as Recovery
    from guardtrain.loops.callbacks import RegressionGuard as RegressionGuard
    from guardtrain.loops.callbacks import Remedies as Remedies
    from guardtrain.loops.callbacks import SetupGuard as SetupGuard
    from guardtrain.loops.callbacks import SpikeGuard as SpikeGuard
    from guardtrain.loops.callbacks import ValidationGuard as ValidationGuard
    from guardtrain.loops.callbacks import default_guards as default_guards
    from guardtrain.loops.huggingface import guard_hf_trainer as guard_hf_trainer
    from guardtrain.loops.plain import GuardedLoop as GuardedLoop
    from guardtrain.loops.replay import replay as replay
    from guardtrain.loops.script.attach import attach as attach
    from guardtrain.parity.check import check_parity as check_parity

_HOMES = {
    "BlowupGuard": "loops.callbacks",
    "Detector": "loops.callbacks",
    "Diagnosis": "loops.callbacks",
    "DivergenceProbe": "loops.callbacks",
    "DriftGuard": "loops.callbacks",
    "Fault": "faults.fault",
    "Finding": "core.findings",
    "GradNormMonitor": "loops.callbacks",
    "GuardHalt": "core.halt",
    "GuardedLoop": "loops.plain",
    "NonFiniteGuard": "loops.callbacks",
    "Recovery": "loops.callbacks",
    "RegressionGuard": "loops.callbacks",
    "Remedies": "loops.callbacks",
    "SetupGuard": "loops.callbacks",
    "SpikeGuard": "loops.callbacks",
    "ValidationGuard": "loops.callbacks",
    "attach": "loops.script.attach",
    "audit": "auditing.run",
    "check_parity": "parity.check",
    "default_guards": "loops.callbacks",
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
