"""The settings that make a transformer block the function that it is."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": F.silu,
    "tanh GELU": lambda x: F.gelu(x, approximate="tanh"),
    "exact GELU": F.gelu,
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "ReLU": F.relu,
    "squared ReLU": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}
STREAM_SITES = ("attention", "mlp", "output")
"""The places of a norm that is as wide as the model: before either branch, and at the block's end."""


@dataclass
class Wiring:
    head_size: int
    on_stream: set[str] = field(default_factory=set)
    """The sites whose norm replaces the residual stream, and does not only feed a branch."""
    shares_norm: bool = False
    """Whether the MLP reads the attention's norm."""
    is_parallel: bool = False


@dataclass(frozen=True)
class Norm:
    is_centred: bool
    floor: float
    """What is added to the mean square, as it was measured."""
    summed: int = 1
    """For a norm that divides by the root of a sum, as TE's `L2Normalization` does, the number of terms."""

    @property
    def eps(self) -> float:
        return roundest(self.floor * self.summed, 0.01) if self.floor > 1e-13 else 0.0

    @property
    def kind(self) -> str:
        return "LayerNorm" if self.is_centred else "RMSNorm"


@dataclass(frozen=True)
class Mask:
    rows: Tensor
    """Which tokens the first, the middle and the last token see."""
    reach: tuple[int, int] | None
    """How far back and ahead a token sees, with -1 for no limit. None if the rows follow no such rule."""

    @staticmethod
    def band(reach: tuple[int, int], length: int) -> Tensor:
        back, ahead = (length if each < 0 else each for each in reach)
        return torch.ones(length, length, dtype=torch.bool).tril(ahead).triu(-back)

    @property
    def is_inverted(self) -> bool:
        middle = self.rows.shape[1] // 2
        return bool(self.rows[1, middle + 1 :].all() and not self.rows[1, : middle + 1].any())


@dataclass(frozen=True)
class Rope:
    is_interleaved: bool
    angles: Tensor
    """By how much each pair of channels turns from one position to the next."""
    is_rotation: bool
    """False if the two channels of a pair turn by different angles."""
    base: float | None
    stretch: float
    """The factor by which positions are interpolated."""
    is_plain: bool
    """Whether the base and the stretch account for every angle."""
    error: float
    """The relative uncertainty of the base."""
    late: Tensor | None = None
    """The angles at the last position that was tried, if a token there sees the first."""

    def has_angles_of(self, other: "Rope") -> bool:
        if self.is_plain and other.is_plain:
            return True
        return self.angles.shape == other.angles.shape and torch.allclose(
            self.angles, other.angles, 0.02, 1e-9
        )

    def drift_from(self, other: "Rope") -> float:
        if self.late is None or other.late is None or self.late.shape != other.late.shape:
            return 0.0
        return float(((self.late - other.late + torch.pi) % (2 * torch.pi) - torch.pi).abs().max())


@dataclass(frozen=True)
class Dropouts:
    attention: tuple[float, ...] = ()
    hidden: tuple[float, ...] = ()
    """One rate for each time that it is applied."""
    inner: tuple[float, ...] = ()
    has_other_randomness: bool = False


@dataclass
class Form:
    time_first: bool
    wiring: Wiring
    mask: Mask
    dropouts: Dropouts
    norms: dict[str, Norm] = field(default_factory=dict)
    """By site. That of queries and keys is under `qk`."""
    activation: str | None = None
    """None if it is not one of `ACTIVATIONS`."""
    sees_first_token: bool = True
    """Whether the second token does. If not, RoPE and the QK norm could not be read."""
    rope: Rope | None = None
    qk_norm_before_rope: bool | None = None
    """None if it makes no difference."""

    def describes(self, branch: str) -> bool:
        """Whether every setting of `attention` or `mlp` is one that can be written down."""
        if branch == "mlp":
            return self.activation is not None
        return (
            self.mask.reach is not None and self.sees_first_token and (not self.rope or self.rope.is_rotation)
        )


def roundest(value: float, error: float) -> float:
    """The number with the fewest digits that lies within a relative `error` of `value`."""
    candidates = (float(f"{value:.{digits}e}") for digits in range(17))
    return next(each for each in candidates if abs(each - value) <= error * value)
