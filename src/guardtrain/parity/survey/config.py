"""The settings that decide what a transformer block computes, and a plain block that computes just that.

Comparing a real block with `run_config` shows whether it does anything that its measured settings do not
cover.

Shape suffixes: T tokens, D model width, H heads, K head size.
"""

from collections.abc import Callable, Mapping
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
    """How the norms and the two branches are connected."""

    head_size: int
    on_stream: set[str] = field(default_factory=set)
    """The sites whose norm replaces the residual stream, and does not only feed a branch."""
    shares_norm: bool = False
    """Whether the MLP reads the attention's norm."""
    is_parallel: bool = False
    normed_after: set[str] = field(default_factory=set)
    """The branches whose output goes through a norm before it is added."""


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
    """False if the angles were laid out for the other pairing."""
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
class BlockConfig:
    """The measured settings of a block. Its sizes are in its `Layout`."""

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
    logit_scale: float = 1.0
    """In units of the usual scale, which is one over the root of a head's size."""
    logit_cap: float | None = None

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


def run_config(config: BlockConfig, weights: Mapping[str, Tensor], x_TD: Tensor) -> Tensor:
    """The output of the block that `config` describes. `weights` are by slot, and a branch without any adds nothing."""
    wiring = config.wiring
    first = _norm(config, weights, "attention", x_TD)
    stream = first if "attention" in wiring.on_stream else x_TD

    def added(branch: str, y_TD: Tensor) -> Tensor:
        return F.rms_norm(y_TD, y_TD.shape[-1:], eps=1e-6) if branch in wiring.normed_after else y_TD

    attended = added("attention", _attention(config, weights, first)) if "out" in weights else 0 * x_TD
    if not wiring.is_parallel:
        stream = stream + attended
    second = first if wiring.shares_norm else _norm(config, weights, "mlp", stream)
    stream = second if "mlp" in wiring.on_stream else stream
    if wiring.is_parallel:
        stream = stream + attended
    if "down" in weights:
        stream = stream + added("mlp", _mlp(config, weights, second))
    return _norm(config, weights, "output", stream)


def _norm(config: BlockConfig, weights: Mapping[str, Tensor], site: str, x: Tensor) -> Tensor:
    if (norm := config.norms.get(site if site not in ("query", "key") else "qk")) is None:
        return x
    x = x - x.mean(-1, keepdim=True) if norm.is_centred else x
    x = x * (x.square().mean(-1, keepdim=True) + norm.floor).rsqrt() / norm.summed**0.5
    return x * weights.get(f"{site}_gain", 1) + weights.get(f"{site}_shift", 0)


def _linear(weights: Mapping[str, Tensor], slot: str, x: Tensor) -> Tensor:
    matrix = weights[slot].T if slot in ("out", "down") else weights[slot]
    return F.linear(x, matrix, weights.get(f"{slot}_bias"))


def _mlp(config: BlockConfig, weights: Mapping[str, Tensor], x_TD: Tensor) -> Tensor:
    activate, up = ACTIVATIONS[config.activation or "SiLU"], _linear(weights, "up", x_TD)
    hidden = activate(_linear(weights, "gate", x_TD)) * up if "gate" in weights else activate(up)
    return _linear(weights, "down", hidden)


def _attention(config: BlockConfig, weights: Mapping[str, Tensor], x_TD: Tensor) -> Tensor:
    size = config.wiring.head_size

    def heads(slot: str) -> Tensor:
        projected = _linear(weights, slot, x_TD)
        if slot == "value":
            return projected.unflatten(1, (-1, size))
        span = len(weights[f"{slot}_gain"]) if f"{slot}_gain" in weights else size

        def norm(x_THK: Tensor) -> Tensor:
            return _norm(config, weights, slot, x_THK.reshape(len(x_THK), -1, span)).view_as(x_THK)

        x_THK = projected.unflatten(1, (-1, size))
        if config.qk_norm_before_rope is False:
            return norm(_rotate(config.rope, x_THK))
        return _rotate(config.rope, norm(x_THK))

    query, key, value = (heads(slot).transpose(0, 1) for slot in ("query", "key", "value"))
    key, value = (each.repeat_interleave(len(query) // len(key), 0) for each in (key, value))
    is_seen = Mask.band(config.mask.reach or (-1, 0), len(x_TD)).to(x_TD.device)
    logits, cap = query @ key.mT * (config.logit_scale * size**-0.5), config.logit_cap
    logits = (cap * (logits / cap).tanh() if cap else logits).masked_fill(~is_seen, -torch.inf)
    return _linear(weights, "out", (logits.softmax(-1) @ value).transpose(0, 1).flatten(1))


def pairs(count: int, is_interleaved: bool) -> tuple[slice, slice]:
    """The first and the second channels of `count` pairs."""
    if is_interleaved:
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(0, count), slice(count, 2 * count)


def _rotate(rope: Rope | None, x_THK: Tensor) -> Tensor:
    if rope is None:
        return x_THK
    angles = (torch.arange(len(x_THK))[:, None, None] * rope.angles).to(x_THK)
    first, second = pairs(len(rope.angles), rope.is_interleaved)
    turned = x_THK.clone()
    turned[..., first] = x_THK[..., first] * angles.cos() - x_THK[..., second] * angles.sin()
    turned[..., second] = x_THK[..., second] * angles.cos() + x_THK[..., first] * angles.sin()
    return turned
