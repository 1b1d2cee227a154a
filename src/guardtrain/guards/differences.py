"""What the `DivergenceProbe` knows of each module: how much it differs from its reference, and since when.

A known difference becomes the module's level. The probe goes on watching, and what rises far above that is news.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from guardtrain.core.health import DIVERGENCE, LOGITS, Health
from guardtrain.parity.compare import Verdict
from guardtrain.parity.wording import advice_for

_MUCH_LARGER = 8


@dataclass
class Differences:
    """It goes into checkpoints."""

    reported: list[str] = field(default_factory=list)
    only_rounding: list[str] = field(default_factory=list)
    """Those of the reported modules that agree with their reference in fp32."""
    last_agreed: dict[str, int] = field(default_factory=dict)
    """For each module, the last step at which it agreed with its reference."""
    differed: dict[str, list[int]] = field(default_factory=dict)
    """For each module, the first and the last step at which it did not."""
    levels: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each reported module, the largest of its `Verdict.sizes` so far."""
    settings: dict[str, list[str]] = field(default_factory=dict)
    """For each reported module, the settings that have been named."""

    def is_news(self, name: str, verdict: Verdict, counts_fp32: bool) -> bool:
        """A difference that only fp32 shows grows as the model learns. So alone, that counts only if it is asked to."""
        if name not in self.reported or verdict.cause == "transient":
            return True
        if name not in self.levels:  # from the checkpoint of a release that kept none
            return False
        levels = self.levels[name]

        def growth(precision: str) -> float:
            """A difference in the outputs is one in the gradients too."""
            forward, backward = (max(levels.get(precision + each, 0), 1) for each in ("forward", "backward"))
            now = [verdict.sizes.get(precision + each, 0) for each in ("forward", "backward")]
            return max(now[0] / forward, now[1] / max(forward, backward))

        # FP8's noise leaves no room for much larger, and its threshold is lower.
        enough = (
            min(_MUCH_LARGER, verdict.threshold / 2) if verdict.ratio > verdict.threshold else _MUCH_LARGER
        )
        has_grown = growth("") > enough or (
            growth("fp32 ") > _MUCH_LARGER and (counts_fp32 or growth("") > 3)
        )
        return has_grown or bool({each.setting for each in verdict.differences} - set(self.settings[name]))

    def note_reported(self, name: str, causes: Collection[str | None]) -> None:
        """An event has named the module, with these causes on the ranks."""
        if name not in self.reported and set(causes) != {"transient"}:
            self.reported.append(name)
            self.only_rounding.append(name)
        if "implementation" in causes:
            self.only_rounding = [each for each in self.only_rounding if each != name]

    def learn(self, name: str, verdicts: Collection[Verdict]) -> None:
        if name in self.reported:
            levels, settings = self.levels.setdefault(name, {}), self.settings.setdefault(name, [])
            for verdict in (each for each in verdicts if each.cause != "transient"):
                levels |= {
                    key: min(max(size, levels.get(key, 0)), 1e30) for key, size in verdict.sizes.items()
                }
                settings += {each.setting for each in verdict.differences} - set(settings)

    def forget(self, name: str, health: Health) -> None:
        """A remedy has made the module agree, so any later difference is news again."""
        self.reported = [each for each in self.reported if each != name]
        self.only_rounding = [each for each in self.only_rounding if each != name]
        for known in (self.differed, self.levels, self.settings):
            known.pop(name, None)
        health.close(_key(name))

    def is_open(self, name: str, health: Health) -> bool:
        return _key(name) in health.findings

    def may_be_over(self, name: str, step: int, health: Health, was_resumed: bool) -> bool:
        """Amplified rounding comes and goes, so it must stay away. A resume may have mended a wrong setting."""
        first, last = self.differed.get(name, (0, 0))
        is_due = (was_resumed and name not in self.only_rounding) or step - last > last - first
        return is_due and self.is_open(name, health)

    def follow(
        self, name: str, step: int, verdicts: Collection[Verdict], is_over: bool, health: Health
    ) -> None:
        """Keep the module's open finding up to date. It `is_over` unless one of the verdicts has a cause."""
        bad, first = [each for each in verdicts if each.cause], self.differed.get(name, [step])[0]
        if not bad and is_over:
            health.close(_key(name))
            if name not in self.reported:  # it was transient
                self.differed.pop(name, None)
        elif bad or (self.is_open(name, health) and any(each.ratio > each.threshold for each in verdicts)):
            self.differed[name] = [first, step]
        if bad and not self.is_open(name, health):
            message = f"{name} differs from its reference, first at step {first}. {advice_for(bad[0])}"
            since = min(self.last_agreed.get(name, -1) + 1, first)
            is_rounding = bad[0].cause == "precision" and not bad[0].is_explained
            health.open(_key(name), message, since, follows=LOGITS if is_rounding else None)


def _key(name: str) -> str:
    return f"{DIVERGENCE}: {name}"
