"""Measures each setting of a block by an experiment that no other setting disturbs.

The gradient of a matrix is the outer product of what enters it and what comes back. So with a branch's last
matrix at zero, its gradient shows the branch's hidden values, and the block's output is left alone.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from guardtrain.parity.survey.form import (
    ACTIVATIONS,
    STREAM_SITES,
    Dropouts,
    Form,
    Mask,
    Norm,
    Rope,
    Wiring,
    roundest,
)
from guardtrain.parity.survey.layout import ATTENTION, MLP, Rig
from guardtrain.parity.survey.model import pairs
from guardtrain.parity.survey.roles import FAINT

# Powers of two, so that scaling by them rounds nothing, not even in TF32.
_LOUD, _QUIET, _LINEAR = 2.0**10, 2.0**-20, 2.0**-14
_TF32 = 2.0**-10
_POINTS = (1.0, -3.5, 4.0, -1.0, 2.0, -2.0, 0.5, 12.0)
"""Where activations are read. The two GELUs differ by a quarter at -3.5, and a clamp shows at 12."""


def read_form(rig: Rig, wiring: Wiring, training: bool) -> Form:
    form = Form(rig.bench.time_first, wiring, _mask(rig), _dropouts(rig, training))
    for site in STREAM_SITES:
        may_lack_gain = site != "output" and not wiring.on_stream and not wiring.shares_norm
        is_read = may_lack_gain or f"{site}_gain" in rig.layout.slots
        if is_read and (norm := _norm(partial(_response, rig, wiring, site), rig.bench.u.sign())):
            form.norms[site] = norm
    form.activation = _activation(rig, form)
    form.sees_first_token = bool(_turned(rig, torch.ones(wiring.head_size).cumsum(0)).any())
    if form.sees_first_token:
        span = rig.layout.size("key_gain") or wiring.head_size
        if norm := _norm(partial(_turned, rig), 1 - 2.0 * (torch.arange(span) % 2)):
            form.norms["qk"] = norm
        form.rope = _rope(rig, wiring.head_size, is_centred=bool(norm and norm.is_centred))
    return form


def _mask(rig: Rig) -> Mask:
    bench, length = rig.bench, rig.bench.long
    positions, rows = [0, length // 2, length - 1], []
    for position in positions:
        x_TD = bench.at(position, bench.w, bench.u.expand(length, -1))
        dy_TD = bench.at(position, bench.u, 0 * x_TD)
        reading = rig.run(
            x_TD, dy_TD, value=bench.tokens(0, count=1) / bench.width, out=FAINT * bench.u[None]
        )
        row = reading.dx_TD.any(1).cpu()
        # The stream reaches the token itself in any case, so its own value has to tell.
        value = rig.layout.read(reading.grads, "value")[0]
        row[position] = bool((value @ bench.w).abs() > 1e-5 * (value @ bench.u).abs())
        rows.append(row)
    back, ahead = (int(row.sum()) - 1 for row in (rows[2], rows[0]))
    reach = (-1 if back == length - 1 else back, -1 if ahead == length - 1 else ahead)
    is_band = torch.equal(Mask.band(reach, length)[positions], torch.stack(rows))
    return Mask(torch.stack(rows), reach if is_band else None)


def _dropouts(rig: Rig, training: bool) -> Dropouts:
    if not training:
        return Dropouts()
    bench, weights = rig.bench, rig.weights(**rig.random(*ATTENTION, *MLP))
    still, trained = (bench.run(weights, bench.tokens(0), bench.tokens(1), mode) for mode in (False, True))
    rates: dict[str, list[float]] = {"attention": [], "hidden": [], "inner": []}
    for rate, shape in trained.dropouts:
        is_hidden = shape is not None and len(shape) < 4 and shape[-1] == bench.width
        is_attention = shape is None or len(shape) > 3 or shape[-2:] == (bench.short, bench.short)
        rates["hidden" if is_hidden else "attention" if is_attention else "inner"].append(rate)
    return Dropouts(
        tuple(sorted(set(rates["attention"]))),
        tuple(rates["hidden"]),
        tuple(rates["inner"]),
        has_other_randomness=not torch.allclose(still.y_TD, trained.y_TD, rtol=0, atol=5e-3),
    )


def _norm(response: Callable[[Tensor], Tensor], token: Tensor) -> Norm | None:
    """The norm, if any, in a `response` that is linear in the norm's output. `token` is made of 1, -1 and 0."""
    loud = response(_LOUD * token)

    def share(other: Tensor) -> float:
        return float((response(other) * loud).sum() / loud.square().sum())

    if not 0.99 < share(_LOUD / 4 * token) < 1.01:
        return None
    is_late = token.abs().cumsum(0) > token.abs().sum() / 2
    if (
        share(_LOUD * token * (1 + 3 * is_late)) > 0.99
    ):  # a clamp is as deaf to loudness, but also to direction
        return None
    quiet = share(_QUIET * token)
    eps = _QUIET**2 * float(token.square().mean()) * (max(quiet, 1e-30) ** -2 - 1)
    return Norm(share(_LOUD * (token + 1)) > 0.95, max(eps, 0.0))


def _response(rig: Rig, wiring: Wiring, site: str, token: Tensor) -> Tensor:
    """A number in proportion to what the norm at `site` makes of `token`."""
    bench, index = rig.bench, STREAM_SITES.index(site)
    x_TD, dy_TD, gains = bench.same(token), bench.same(bench.w), {}
    if earlier := [each for each in STREAM_SITES[:index] if each in wiring.on_stream]:
        # An earlier norm would undo any change of the input, so its gain has to make the token.
        signs = 1 - 2.0 * (torch.arange(bench.width, device=bench.device) % 2)
        x_TD, gains = bench.same(_LOUD * signs), {f"{earlier[-1]}_gain": token * signs}
    if site in wiring.on_stream:
        # Later norms are linear for inputs that are small enough.
        for each in (each for each in STREAM_SITES[index:-1] if each in wiring.on_stream):
            least = 2.0**-23 if rig.layout.is_zero_centred(f"{each}_gain") else 2.0**-36
            gains[f"{each}_gain"] = torch.full_like(token, least)
        return (rig.run(x_TD, dy_TD, **gains).y_TD[0] @ bench.u).cpu().double()

    def hidden(scale: float) -> Tensor:
        slots, last = (["value"], "out") if site == "attention" else (["gate", "up"], "down")
        reading = rig.run(x_TD, dy_TD, **gains, **dict.fromkeys(slots, rig.reading(bench.u, scale)))
        # They scale the gradient as they do the stream.
        later_norms = (reading.y_TD[0] @ bench.u) / (token @ bench.u)
        return (rig.layout.read(reading.grads, last)[0] @ bench.w / later_norms).cpu().double().abs()

    # Near zero, every activation is a power of its input.
    once = hidden(_LINEAR)
    return once ** (1 / (hidden(2 * _LINEAR) / once).log2().round())


def _activation(rig: Rig, form: Form) -> str | None:
    bench, layout = rig.bench, rig.layout
    points = torch.tensor(_POINTS[: layout.size("down")])
    lines = {"up": rig.reading(bench.u, points)}
    if "gate" in layout.slots:
        lines = {"gate": lines["up"], "up": rig.reading(bench.u, torch.ones_like(points))}
    is_normed = "mlp" in form.norms or form.wiring.shares_norm or "attention" in form.wiring.on_stream
    x_TD = bench.same(bench.u * (_LOUD if is_normed else 1))
    seen = (rig.gradient("down", x_TD, bench.same(bench.w), **lines)[: len(points)] @ bench.w).cpu()

    def error(name: str) -> float:
        expected = ACTIVATIONS[name](points)
        return float(((seen / seen[0] * expected[0] - expected).abs() / (expected.abs() + 1e-5)).max())

    best = min(ACTIVATIONS, key=error)
    return best if error(best) < 0.08 else None


def _turned(rig: Rig, key: Tensor, position: int = 1) -> Tensor:
    """The first token's `key` as a later token's query meets it, which is that query's gradient."""
    bench = rig.bench
    x_TD = bench.at(0, bench.u, bench.w.expand(max(bench.short, position + 1), -1))
    grad = rig.gradient(
        "query",
        x_TD,
        bench.at(position, bench.u, 0 * x_TD),
        key=rig.reading(bench.u, key),
        value=rig.reading(bench.u),
        out=FAINT * bench.u[None],
    )
    return (grad[: len(key)] @ bench.w).cpu().double()


def _rope(rig: Rig, size: int, is_centred: bool) -> Rope | None:
    """A centring norm adds one unknown to all channels, which costs the small angles their precision."""
    single = _turned(rig, torch.eye(size)[0])
    leaked = (single - single.median()).abs()
    if leaked[1:].max() < 1e-4 * leaked[0]:
        return None
    partner = int(leaked[1:].argmax()) + 1
    is_interleaved = partner == 1
    first, second = pairs(size // 2 if is_interleaved else min(partner, size // 2), is_interleaved)
    key = torch.zeros(size)
    key[first] = signs = 1 - 2.0 * (torch.arange(len(key[first])) % 2)
    turned = _turned(rig, key)
    if is_centred:  # the unknown is what gives all pairs one length
        terms = torch.stack([turned[first] + turned[second], turned.abs().max().expand(len(signs))], 1)
        turned += torch.linalg.lstsq(terms, -(turned[first] ** 2 + turned[second] ** 2)).solution[0] / 2
    cos, sin = turned[first] * signs, -turned[second] * signs
    angles, lengths = torch.atan2(sin, cos), torch.hypot(sin, cos)
    if is_interleaved and not is_centred:
        angles = angles[: int(angles.nonzero().max()) + 1]
    is_rotation = bool(lengths.min() > 0.97 * lengths.max())
    late = _turned(rig, key, rig.bench.long - 1)
    is_late = bool(late.any()) and not is_centred
    late_angles = torch.atan2(-late[second] * signs, late[first] * signs) if is_late else None
    # A rotation keeps lengths, so their spread shows whether something was rounded to 16 bits or to TF32.
    readings = [lengths, torch.hypot(late[first], late[second])] if is_late else [lengths]
    spread = max(float(each.max() / each.min()) - 1 for each in readings)
    noise = min(max(spread, _TF32), 10 * _TF32) if spread > 3e-6 else 3e-6
    errors = noise / angles.abs() if is_centred else torch.full_like(angles, noise)
    spectrum = _spectrum(angles, errors, least=0.02 if is_centred else 0)
    return Rope(is_interleaved, angles, is_rotation, *spectrum, late_angles)


def _spectrum(angles: Tensor, errors: Tensor, least: float) -> tuple[float | None, float, bool, float]:
    """The base and stretch of the longest run of leading angles that fall geometrically, whether that is all
    of them, and the base's uncertainty. Llama 3 and YaRN scale only the later ones."""
    known = int((angles > least).cumprod(0).sum())
    for count in range(known, 2 if known > 2 else 1, -1):
        terms = torch.stack([torch.arange(count).double() / len(angles), torch.ones(count).double()], 1)
        logs, solver = -angles[:count].log(), (terms / errors[:count, None]).pinverse()
        solution = solver @ (logs / errors[:count])
        if (misfit := (terms @ solution - logs).abs()).le(0.01 + errors[:count]).all():
            error = float(solver[0].abs() @ (2 * misfit / errors[:count]).clamp_min(1))
            base, stretch = (roundest(math.exp(log), error) for log in solution.tolist())
            return base, stretch, count == known and bool((angles >= -least).all()), error
    return None, 1.0, len(angles) == 1, 0.0
