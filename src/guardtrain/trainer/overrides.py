"""The override of the trainer's command that makes a remedy permanent."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from guardtrain.remedies.remedy import Remedy
from guardtrain.remedies.updates import LowerRate
from guardtrain.remedies.wording import Wording
from guardtrain.trainer.config import RunConfig

_SETTINGS = {
    "uncompiled:head": "compile.head=false",
    "uncompiled:blocks.*": "compile.blocks=false",
    "uncompiled": "compile.blocks=false compile.head=false",
    "no_fp8:blocks.*": "model.fp8=null",
    "no_fp8": "model.fp8=null",
    "fp32": "trainer.precision=fp32",
}


@dataclass
class Overrides(Wording):
    """Words a remedy's advice as a command-line override, such as `compile.head=false`."""

    config: RunConfig

    def permanent(self, remedy: Remedy, in_force: Sequence[Remedy]) -> str:
        if setting := self._setting(remedy):
            return setting
        specs = ",".join(each.spec for each in in_force if not self._setting(each))
        return "guards=heal " + shlex.quote(f"guards.remedies.start_with=[{specs}]")

    def _setting(self, remedy: Remedy) -> str | None:
        """The trainer's setting that has the same effect as `remedy`, if it has one."""
        if isinstance(remedy, LowerRate) and (rate := self._only_rate()):
            return _rate_override(rate * remedy.factor)
        return _SETTINGS.get(remedy.spec)

    def is_adopted(self, permanent: str) -> bool:
        """Whether the config already has this override, so that the remedy must not be applied again.

        Only a lower rate needs that. Any other remedy does nothing once its setting is made.
        """
        rate = self._only_rate()
        return rate is not None and permanent == _rate_override(rate)

    def _only_rate(self) -> float | None:
        """`optimizer.lr`, unless a group or a scheduler may have a rate that does not follow it."""
        optimizer = self.config.optimizer
        others = [optimizer.get("matrices") or {}, *(optimizer.get("groups") or {}).values()]
        is_only = not self.config.schedule.scheduler and not any("lr" in other for other in others)
        rate = optimizer.get("lr")
        return rate if is_only and isinstance(rate, int | float) else None


def _rate_override(rate: float) -> str:
    return f"optimizer.lr={rate:.3g}"
