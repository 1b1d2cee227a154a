"""Measures each setting of a block, by an experiment that no other setting disturbs.

So several wrong settings are all found at once. The experiments need the block's hidden values, and get them
without hooks: the gradient of a matrix is the outer product of its input and its output's gradient. With a
branch's last matrix at zero, that matrix's gradient shows the hidden values, and the branch adds nothing to
the output.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from guardtrain.parity.survey.config import (
    ACTIVATIONS,
    STREAM_SITES,
    BlockConfig,
    Dropouts,
    Mask,
    Norm,
    Rope,
    Wiring,
    pairs,
    roundest,
)
from guardtrain.parity.survey.layout import ATTENTION, MLP, SlottedBlock
from guardtrain.parity.survey.roles import FAINT

# Powers of two, so that scaling by them rounds nothing, not even in TF32.
_LARGE, _TINY, _LINEAR = 2.0**10, 2.0**-20, 2.0**-14
_TF32 = 2.0**-10
_POINTS = (1.0, -3.5, 4.0, -1.0, 2.0, -2.0, 0.5, 12.0)
"""Where activations are read. The two GELUs differ by a quarter at -3.5, and a clamp shows at 12."""


def read_config(block: SlottedBlock, wiring: Wiring, training: bool) -> BlockConfig:
    config = BlockConfig(block.box.time_first, wiring, _mask(block), _dropouts(block, training))
    for site in STREAM_SITES:
        may_lack_gain = site != "output" and not wiring.on_stream and not wiring.shares_norm
        is_read = may_lack_gain or f"{site}_gain" in block.layout.slots
        if is_read and (norm := read_norm(partial(_norm_response, block, wiring, site), block.box.u.sign())):
            config.norms[site] = norm
    config.activation = _activation(block, config)
    config.sees_first_token = bool(_rotated_key(block, torch.ones(wiring.head_size).cumsum(0)).any())
    if config.sees_first_token:
        span = block.layout.size("key_gain") or wiring.head_size
        if norm := read_norm(partial(_rotated_key, block), alternating(span)):
            config.norms["qk"] = norm
        config.rope = _rope(block, wiring.head_size, is_centred=bool(norm and norm.is_centred))
        if not config.rope or config.rope.is_rotation:
            _read_logits(block, config)
    return config


def _mask(block: SlottedBlock) -> Mask:
    """Which tokens a token sees: those that get a gradient from its output."""
    box, length = block.box, block.box.long
    positions, rows = [0, length // 2, length - 1], []
    for position in positions:
        x_TD = box.at(position, box.w, box.u.expand(length, -1))
        dy_TD = box.at(position, box.u, 0 * x_TD)
        result = block.run(x_TD, dy_TD, value=box.tokens(0, count=1) / box.width, out=FAINT * box.u[None])
        row = result.dx_TD.any(1).cpu()
        # The stream reaches the token itself in any case, so its own value has to tell.
        value = block.layout.read(result.grads, "value")[0]
        row[position] = bool((value @ box.w).abs() > 1e-5 * (value @ box.u).abs())
        rows.append(row)
    back, ahead = (int(row.sum()) - 1 for row in (rows[2], rows[0]))
    reach = (-1 if back == length - 1 else back, -1 if ahead == length - 1 else ahead)
    is_band = torch.equal(Mask.band(reach, length)[positions], torch.stack(rows))
    return Mask(torch.stack(rows), reach if is_band else None)


def _dropouts(block: SlottedBlock, training: bool) -> Dropouts:
    """The dropout rates. Where each applies is told by the shape of the tensor that it is applied to."""
    if not training:
        return Dropouts()
    box, weights = block.box, block.weights(**block.random(*ATTENTION, *MLP))
    still, trained = (box.run(weights, box.tokens(0), box.tokens(1), mode) for mode in (False, True))
    rates: dict[str, list[float]] = {"attention": [], "hidden": [], "inner": []}
    for rate, shape in trained.dropouts:
        is_hidden = shape is not None and len(shape) < 4 and shape[-1] == box.width
        is_attention = shape is None or len(shape) > 3 or shape[-2:] == (box.short, box.short)
        rates["hidden" if is_hidden else "attention" if is_attention else "inner"].append(rate)
    return Dropouts(
        tuple(sorted(set(rates["attention"]))),
        tuple(rates["hidden"]),
        tuple(rates["inner"]),
        has_other_randomness=not torch.allclose(still.y_TD, trained.y_TD, rtol=0, atol=5e-3),
    )


def alternating(count: int) -> Tensor:
    """1, -1, 1 and so on, which a norm leaves as it is."""
    return 1 - 2.0 * (torch.arange(count) % 2)


def read_norm(response: Callable[[Tensor], Tensor], token: Tensor) -> Norm | None:
    """The norm, if there is one, behind a `response` that is linear in its output. `token` is made of 1, -1 and 0.

    A norm gives the same for a large input at any scale. A tiny input reveals its epsilon, and an added
    constant whether it subtracts the mean.
    """
    large = response(_LARGE * token)

    def share(other: Tensor) -> float:
        return float((response(other) * large).sum() / large.square().sum())

    if not 0.99 < share(_LARGE / 4 * token) < 1.01:
        return None
    is_late = token.abs().cumsum(0) > token.abs().sum() / 2
    # A clamp also ignores the input's scale. Unlike a norm, it ignores a change in its direction too.
    if share(_LARGE * token * (1 + 3 * is_late)) > 0.99:
        return None
    tiny = share(_TINY * token)
    eps = _TINY**2 * float(token.square().mean()) * (max(tiny, 1e-30) ** -2 - 1)
    return Norm(share(_LARGE * (token + 1)) > 0.95, max(eps, 0.0))


def _norm_response(block: SlottedBlock, wiring: Wiring, site: str, token: Tensor) -> Tensor:
    """A number in proportion to what the norm at `site` makes of `token`."""
    box, index = block.box, STREAM_SITES.index(site)
    x_TD, dy_TD, gains = box.same(token), box.same(box.w), {}
    if earlier := [each for each in STREAM_SITES[:index] if each in wiring.on_stream]:
        # An earlier norm would undo any change of the input, so its gain has to make the token.
        signs = alternating(box.width).to(box.device)
        x_TD, gains = box.same(_LARGE * signs), {f"{earlier[-1]}_gain": token * signs}
    if site in wiring.on_stream:
        # Later norms are linear for inputs that are small enough.
        for each in (each for each in STREAM_SITES[index:-1] if each in wiring.on_stream):
            least = 2.0**-23 if block.layout.is_zero_centred(f"{each}_gain") else 2.0**-36
            gains[f"{each}_gain"] = torch.full_like(token, least)
        return (block.run(x_TD, dy_TD, **gains).y_TD[0] @ box.u).cpu().double()

    def hidden(scale: float) -> Tensor:
        slots, last = (["value"], "out") if site == "attention" else (["gate", "up"], "down")
        result = block.run(x_TD, dy_TD, **gains, **dict.fromkeys(slots, block.projection(box.u, scale)))
        # They scale the gradient as they do the stream.
        later_norms = (result.y_TD[0] @ box.u) / (token @ box.u)
        return (block.layout.read(result.grads, last)[0] @ box.w / later_norms).cpu().double().abs()

    # Near zero, every activation is a power of its input.
    once = hidden(_LINEAR)
    return once ** (1 / (hidden(2 * _LINEAR) / once).log2().round())


def _activation(block: SlottedBlock, config: BlockConfig) -> str | None:
    """The name of the function that the MLP's hidden units follow at `_POINTS`."""
    box, layout = block.box, block.layout
    points = torch.tensor(_POINTS[: layout.size("down")])
    lines = {"up": block.projection(box.u, points)}
    if "gate" in layout.slots:
        lines = {"gate": lines["up"], "up": block.projection(box.u, torch.ones_like(points))}
    is_normed = "mlp" in config.norms or config.wiring.shares_norm or "attention" in config.wiring.on_stream
    x_TD = box.same(box.u * (_LARGE if is_normed else 1))
    seen = (block.gradient("down", x_TD, box.same(box.w), **lines)[: len(points)] @ box.w).cpu()

    def error(name: str) -> float:
        expected = ACTIVATIONS[name](points)
        return float(((seen / seen[0] * expected[0] - expected).abs() / (expected.abs() + 1e-5)).max())

    best = min(ACTIVATIONS, key=error)
    return best if error(best) < 0.08 else None


def _rotated_key(block: SlottedBlock, key: Tensor, position: int = 1) -> Tensor:
    """The first token's `key` after RoPE and any QK norm, as seen from `position`. It is that query's gradient."""
    box = block.box
    x_TD = box.at(0, box.u, box.w.expand(max(box.short, position + 1), -1))
    grad = block.gradient(
        "query",
        x_TD,
        box.at(position, box.u, 0 * x_TD),
        key=block.projection(box.u, key),
        value=block.projection(box.u),
        out=FAINT * box.u[None],
    )
    return (grad[: len(key)] @ box.w).cpu().double()


def _read_logits(block: SlottedBlock, config: BlockConfig) -> None:
    """Measure the scale and the cap of attention's logits, by the odds that the second token gives the first."""
    box, layout, size, norm = block.box, block.layout, config.wiring.head_size, config.norms.get("qk")
    x_TD = box.at(0, box.u, box.same(box.w)) * (_LARGE if "attention" in config.norms else 1)
    gain = 1 / size if layout.size("query_gain") else 1.0
    gains = (
        {"query_gain": torch.full((layout.size("query_gain"),), gain, device=box.device)} if gain != 1 else {}
    )

    def last_channel(slot: str, token: Tensor, value: float) -> Tensor:
        """RoPE turns that one least."""
        return block.projection(token, value * (torch.arange(layout.size(slot)) % size == size - 1))

    def log_odds(first: float, others: float) -> float:
        key = last_channel("key", box.u, first) + last_channel("key", box.w, others)
        value = torch.cat([block.projection(box.u), block.projection(box.w)])
        query, dy_TD = last_channel("query", box.w, 1.0), box.at(1, box.u)
        shares = block.gradient("out", x_TD, dy_TD, query=query, key=key, value=value, **gains)[:2] @ box.u
        return float((shares[0] / shares[1]).log())

    turn = math.cos(config.rope.angles[-1]) if config.rope and 2 * len(config.rope.angles) == size else 1.0
    scale = (log_odds(1, 0) - log_odds(0, 0)) / (turn * (gain * size if norm else 1)) * size**0.5
    if not 0 < scale < math.inf:
        return
    if norm and not gains and not norm.is_centred and scale < size**-0.5:
        # It divides by a sum, and not a mean.
        config.norms["qk"], scale = replace(norm, summed=size), scale * size
    config.logit_scale = 1.0 if abs(scale - 1) < 0.03 else scale
    if norm:  # under which no logit gets large enough for a cap
        return

    def cap_at(logit: float) -> float:
        """A cap flattens the logits by the square of the hyperbolic secant, whatever RoPE adds to the others'."""
        unit = size**0.5 / (scale * turn)
        slope = (log_odds((logit + 1) * unit, logit * unit) - log_odds((logit - 1) * unit, logit * unit)) / 2
        return logit / math.atanh(math.sqrt(1 - slope)) if 0.01 < slope < 0.95 else math.inf

    caps = [cap for cap in map(cap_at, (64, 32, 16, 8, 4)) if cap < math.inf]
    if len(caps) > 1 and abs(caps[1] / caps[0] - 1) < 0.1:
        config.logit_cap = roundest(caps[0], 0.03)


def _rope(block: SlottedBlock, size: int, is_centred: bool) -> Rope | None:
    """Measure RoPE by how it rotates a key: which channels it pairs, and by what angle it turns each pair.

    If the QK norm `is_centred`, it adds an unknown constant to all channels, and the small angles lose
    precision.
    """
    single = _rotated_key(block, torch.eye(size)[0])
    leaked = (single - single.median()).abs()
    if leaked[1:].max() < 1e-4 * leaked[0]:
        return None
    partner = int(leaked[1:].argmax()) + 1
    is_interleaved = partner == 1
    first, second = pairs(size // 2 if is_interleaved else min(partner, size // 2), is_interleaved)
    key = torch.zeros(size)
    key[first] = signs = alternating(len(key[first]))
    turned = _rotated_key(block, key)
    if is_centred:  # the unknown is what gives all pairs one length
        terms = torch.stack([turned[first] + turned[second], turned.abs().max().expand(len(signs))], 1)
        turned += torch.linalg.lstsq(terms, -(turned[first] ** 2 + turned[second] ** 2)).solution[0] / 2
    cos, sin = turned[first] * signs, -turned[second] * signs
    angles, lengths = torch.atan2(sin, cos), torch.hypot(sin, cos)
    if is_interleaved and not is_centred:
        angles = angles[: int(angles.nonzero().max()) + 1]
    # A table for the other pairing gives each pair two angles, or each angle to two pairs.
    is_rotation = bool(lengths.min() > 0.97 * lengths.max() and not (angles[1:] > 0.995 * angles[0]).any())
    late = _rotated_key(block, key, block.box.long - 1)
    is_late = bool(late.any()) and not is_centred
    late_angles = torch.atan2(-late[second] * signs, late[first] * signs) if is_late else None
    # A rotation keeps lengths, so their spread shows whether something was rounded to 16 bits or to TF32.
    readings = [lengths, torch.hypot(late[first], late[second])] if is_late else [lengths]
    spread = max(float(each.max() / each.min()) - 1 for each in readings)
    noise = min(max(spread, _TF32), 10 * _TF32) if spread > 3e-6 else 3e-6
    errors = noise / angles.abs() if is_centred else torch.full_like(angles, noise)
    spectrum = _fit_frequencies(angles, errors, least=0.02 if is_centred else 0)
    return Rope(is_interleaved, angles, is_rotation, *spectrum, late_angles)


def _fit_frequencies(angles: Tensor, errors: Tensor, least: float) -> tuple[float | None, float, bool, float]:
    """Fit RoPE's base and stretch to the angles. Also return whether all angles fit, and the base's uncertainty.

    It uses the longest run of leading angles that fall geometrically, since Llama 3 and YaRN rescale the
    later ones.
    """
    known = int((angles > least).cumprod(0).sum())
    for count in range(known, 2 if known > 2 else 1, -1):
        terms = torch.stack([torch.arange(count).double() / len(angles), torch.ones(count).double()], 1)
        logs, solver = -angles[:count].log(), (terms / errors[:count, None]).pinverse()
        solution = solver @ (logs / errors[:count])
        if (residual := (terms @ solution - logs).abs()).le(0.01 + errors[:count]).all():
            error = float(solver[0].abs() @ (2 * residual / errors[:count]).clamp_min(1))
            base, stretch = (roundest(math.exp(log), error) for log in solution.tolist())
            return base, stretch, count == known and bool((angles >= -least).all()), error
    return None, 1.0, len(angles) == 1, 0.0
