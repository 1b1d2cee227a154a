"""The transformer block that a form describes, against which a reading of a real block is checked.

Shape suffixes: T tokens, D model width, H heads, K head size.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from guardtrain.parity.survey.form import ACTIVATIONS, Form, Mask, Rope


def block(form: Form, weights: Mapping[str, Tensor], x_TD: Tensor) -> Tensor:
    """`weights` are by slot. A branch whose last matrix is missing adds nothing."""
    wiring = form.wiring
    first = _norm(form, weights, "attention", x_TD)
    stream = first if "attention" in wiring.on_stream else x_TD
    attended = _attention(form, weights, first) if "out" in weights else 0 * x_TD
    if not wiring.is_parallel:
        stream = stream + attended
    second = first if wiring.shares_norm else _norm(form, weights, "mlp", stream)
    stream = second if "mlp" in wiring.on_stream else stream
    if wiring.is_parallel:
        stream = stream + attended
    if "down" in weights:
        stream = stream + _mlp(form, weights, second)
    return _norm(form, weights, "output", stream)


def _norm(form: Form, weights: Mapping[str, Tensor], site: str, x: Tensor) -> Tensor:
    if (norm := form.norms.get(site if site not in ("query", "key") else "qk")) is None:
        return x
    x = x - x.mean(-1, keepdim=True) if norm.is_centred else x
    x = x * (x.square().mean(-1, keepdim=True) + norm.floor).rsqrt() / norm.summed**0.5
    return x * weights.get(f"{site}_gain", 1) + weights.get(f"{site}_shift", 0)


def _linear(weights: Mapping[str, Tensor], slot: str, x: Tensor) -> Tensor:
    matrix = weights[slot].T if slot in ("out", "down") else weights[slot]
    return F.linear(x, matrix, weights.get(f"{slot}_bias"))


def _mlp(form: Form, weights: Mapping[str, Tensor], x_TD: Tensor) -> Tensor:
    activate, up = ACTIVATIONS[form.activation or "SiLU"], _linear(weights, "up", x_TD)
    hidden = activate(_linear(weights, "gate", x_TD)) * up if "gate" in weights else activate(up)
    return _linear(weights, "down", hidden)


def _attention(form: Form, weights: Mapping[str, Tensor], x_TD: Tensor) -> Tensor:
    size = form.wiring.head_size

    def heads(slot: str) -> Tensor:
        projected = _linear(weights, slot, x_TD)
        if slot == "value":
            return projected.unflatten(1, (-1, size))
        span = len(weights[f"{slot}_gain"]) if f"{slot}_gain" in weights else size

        def norm(x_THK: Tensor) -> Tensor:
            return _norm(form, weights, slot, x_THK.reshape(len(x_THK), -1, span)).view_as(x_THK)

        x_THK = projected.unflatten(1, (-1, size))
        if form.qk_norm_before_rope is False:
            return norm(_rotate(form.rope, x_THK))
        return _rotate(form.rope, norm(x_THK))

    query, key, value = (heads(slot).transpose(0, 1) for slot in ("query", "key", "value"))
    key, value = (each.repeat_interleave(len(query) // len(key), 0) for each in (key, value))
    is_seen = Mask.band(form.mask.reach or (-1, 0), len(x_TD)).to(x_TD.device)
    logits = (query @ key.mT * size**-0.5).masked_fill(~is_seen, -torch.inf)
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
