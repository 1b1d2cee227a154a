"""Where bad numbers were born."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from guardtrain.numerics.norms import indices_along


@dataclass
class Origin:
    phase: str
    where: str | None
    value: float
    """The worst value that came out."""
    micro_batch: int = 0
    operation: str | None = None
    source: str | None = None
    """`file:line`. For a backward operation, the line of its forward."""
    samples: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    first_tokens: dict[int, int] = field(default_factory=dict)
    """For each of `samples` in which only some positions are bad, the first of those."""
    is_norm: bool = False
    """Whether `value` is only a norm, which has no sign and overflows early."""
    order: tuple[int, ...] = ()
    """Where the ranks share one pass, the rank with the lowest made the bad values, and the others were sent them."""

    def locate(self, bad: Tensor) -> None:
        """Note the samples and positions from a mask over [sample] or [sample, position]."""
        self.samples = indices_along(bad, 0) if bad.ndim else []
        self.tokens = indices_along(bad, 1) if bad.ndim == 2 else []
        self.first_tokens = {
            sample: int(bad[sample].nonzero()[0]) for sample in self.samples if not bad[sample].all()
        }

    def details(self) -> dict[str, Any]:
        names = ("micro_batch", "operation", "source", "samples", "tokens")
        return {name: getattr(self, name) for name in names if getattr(self, name) not in (None, [])}
