"""Finds which lines of which parameters fill which slot, from the gradients that must vanish.

Each experiment closes some paths through the block, and looks at what is left with no gradient. None of
them depends on the block's activation, mask, positions or scale.
"""

import torch
from torch import Tensor

from guardtrain.parity.survey.bench import Bench, Reading, Unrecognised, is_vector
from guardtrain.parity.survey.form import Wiring
from guardtrain.parity.survey.layout import ATTENTION, MLP, Layout, Rig

FAINT = 2.0**-30
"""A branch whose last matrix has this scale leaves the stream as it is, and still has gradients."""


def find_roles(bench: Bench) -> tuple[Rig, Wiring]:
    """The matrices and the gains. Biases are left to `biases.place_biases`."""
    rig = Rig(bench, Layout(bench.shapes))
    rig.layout.nulls = _gains(bench)
    readers, writers = _orient(rig)
    attention, mlp = _branches(rig, readers, writers)
    _split_attention(rig, attention)
    head_size = _heads(rig)
    _split_mlp(rig, mlp)
    return rig, _place_gains(rig, head_size)


def _gains(bench: Bench) -> dict[str, float]:
    """At its null, a gain makes all channels alike, which repeats lines in the gradient of some matrix."""
    weights, x_TD, dy_TD = bench.random_weights(), bench.tokens(0), bench.tokens(1)

    def repeats(**values: float) -> int:
        changed = {name: torch.full_like(weights[name], value) for name, value in values.items()}
        count = torch.zeros((), device=bench.device)
        for grad in bench.run(weights | changed, x_TD, dy_TD).grads.values():
            for axis in () if is_vector(grad.shape) else range(grad.ndim):
                lines = grad.movedim(axis, 0).flatten(1)[:, :16]
                count += (lines.diff(dim=0).abs().amax(1) <= 1e-4 * lines[1:].abs().amax(1)).sum()
        return int(count)

    usual, nulls = repeats(), {}
    for name, shape in bench.shapes.items():
        for null in (0.0, -1.0) if is_vector(shape) else ():
            count = repeats(**{name: null}) - shape.numel() / 2
            # A ReLU that a bias has turned off repeats lines too, but also does so further down.
            if count >= usual and count >= repeats(**{name: null - 0.02}):
                nulls[name] = null
                break
    return nulls


def _orient(rig: Rig) -> tuple[list[str], list[str]]:
    """The gradient of a matrix that reads the stream lies on the input's channels, and of one that writes to it
    on the channels of the output's gradient."""
    bench, layout = rig.bench, rig.layout
    matrices = {n: w * 1e-4 for n, w in bench.random_weights().items() if not is_vector(w.shape)}
    reading = bench.run(rig.weights() | matrices, bench.tokens(0, bench.inner), bench.tokens(1, bench.outer))
    readers: list[str] = []
    writers: list[str] = []
    for name in matrices:
        for axis in range(matrices[name].ndim):
            by_channel = reading.grads[name].abs().movedim(axis, 0).flatten(1).sum(1)
            for channels, found in ((bench.inner, readers), (bench.outer, writers)):
                if len(by_channel) == bench.width and by_channel[channels].sum() > 0.9 * by_channel.sum():
                    layout.axes[name] = axis
                    found.append(name)
    if len(writers) != 2:
        raise Unrecognised(
            f"{len(writers)} of its matrices write to the residual stream, where two were expected"
        )
    return readers, writers


def _everything(rig: Rig, names: list[str]) -> dict[str, Tensor]:
    layout = rig.layout
    sizes = {
        name: layout.shapes[name].numel() // (rig.bench.width if name in layout.axes else 1) for name in names
    }
    return {name: torch.arange(size, device=rig.bench.device) for name, size in sizes.items()}


def _where(lines: dict[str, Tensor], is_chosen: Tensor) -> dict[str, Tensor]:
    chosen = is_chosen.split([len(index) for index in lines.values()])
    return {name: index[mask] for (name, index), mask in zip(lines.items(), chosen, strict=True)}


def _gradient(rig: Rig, reading: Reading, lines: dict[str, Tensor]) -> Tensor:
    return torch.cat([rig.layout.lines(name, reading.grads[name])[index] for name, index in lines.items()])


def _branches(
    rig: Rig, readers: list[str], writers: list[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The lines that attention reads with, and the MLP's. Only attention lets a token see others."""
    bench, lines, random = rig.bench, _everything(rig, readers), rig.bench.random_weights()
    middle = bench.short // 2
    for out, down in (writers, reversed(writers)):
        weights = rig.weights() | {name: random[name] for name in (*readers, out)}
        reading = bench.run(weights, bench.tokens(0), bench.at(middle, bench.w))
        if bench.at(middle, 0 * bench.w, reading.dx_TD).any():
            rig.layout.assign("out", _everything(rig, [out]))
            rig.layout.assign("down", _everything(rig, [down]))
            is_used = _gradient(rig, reading, lines).any(1)
            return _where(lines, is_used), _where(lines, ~is_used)
    raise Unrecognised("neither of its branches is an attention")


def _split_attention(rig: Rig, lines: dict[str, Tensor]) -> None:
    bench, layout, middle = rig.bench, rig.layout, rig.bench.short // 2
    dy_TD = bench.at(middle, bench.w)
    # With all three at zero, only the values have a gradient.
    is_value = _gradient(rig, rig.run(bench.tokens(0), dy_TD, **rig.random("out")), lines).any(1)
    layout.assign("value", _where(lines, is_value))
    # A token's output depends on its own query, and on the keys of others.
    layout.assign("query", lines := _where(lines, ~is_value))
    x_TD = bench.at(middle, bench.w, bench.tokens(0, bench.inner))
    grad = rig.gradient("query", x_TD, bench.at(middle, bench.u), **rig.random(*ATTENTION, scale=0.5)).abs()
    is_query = grad[:, bench.inner].sum(1) < 1e-3 * grad[:, bench.outer].sum(1)
    layout.assign("query", _where(lines, is_query))
    layout.assign("key", _where(lines, ~is_query))
    queries, keys, values, outs = map(layout.size, ATTENTION)
    if not keys or keys != values or queries != outs or queries % keys:
        raise Unrecognised(
            f"its attention seems to have {queries} query, {keys} key and {values} value channels"
        )


def _heads(rig: Rig) -> int:
    """The size of a head. Heads are put in the order of the keys that they share."""
    bench, layout = rig.bench, rig.layout
    x_TD, dy_TD = bench.tokens(0), bench.tokens(1)
    is_used = rig.gradient("query", x_TD, dy_TD, **rig.random("key", "value"), out=rig.reading(bench.w)).any(
        1
    )
    size = int(is_used.sum())
    if not size or not is_used[:size].all() or layout.size("key") % size:
        raise Unrecognised("the channels of a head do not stand together")
    numbers = torch.arange(layout.size("key"), device=bench.device) // size + 1.0
    seen = rig.gradient("out", bench.same(bench.u), bench.same(bench.w), value=rig.reading(bench.u, numbers))
    groups = (seen @ bench.w).abs()
    order = (groups / groups.min()).round().argsort(stable=True)
    for slot in ("query", "out"):
        layout.reorder(slot, order)
    return size


def _split_mlp(rig: Rig, lines: dict[str, Tensor]) -> None:
    bench, layout = rig.bench, rig.layout
    layout.assign("up", lines)
    count, units = layout.size("up"), layout.size("down")
    if count == units:
        return
    # The first unit's two lines tell how far a gate stands from its partner.
    x_TD, dy_TD = bench.same(bench.u), bench.same(bench.w)
    ones = rig.reading(bench.u, torch.ones(count))
    pair = rig.gradient("up", x_TD, dy_TD, up=ones, down=rig.reading(bench.w)).any(1).nonzero().flatten()
    if count != 2 * units or len(pair) != 2 or units % int(pair[1]):
        raise Unrecognised(f"its MLP seems to read {count} channels for {units} hidden units")
    is_first = torch.arange(count, device=bench.device) // pair[1] % 2 == 0
    layout.assign("gate", _where(lines, is_first))
    layout.assign("up", _where(lines, ~is_first))

    def bend(slot: str, other: str) -> Tensor:
        swept = {slot: rig.reading(bench.u, torch.tensor([-1.0, 0, 1])), other: ones[:3]}
        low, middle, high = rig.gradient("down", x_TD, dy_TD, **swept)[:3] @ bench.w
        return (low - 2 * middle + high).abs()

    if bend("up", "gate") > 2 * bend("gate", "up"):
        layout.slots["gate"], layout.slots["up"] = layout.slots["up"], layout.slots["gate"]


def _place_gains(rig: Rig, head_size: int) -> Wiring:
    """With half of a gain at zero, those channels are alike in whatever its norm feeds."""
    bench, layout, wiring = rig.bench, rig.layout, Wiring(head_size)
    matrices = rig.random("query", "key", "value", "gate", "up") | rig.random("out", "down", scale=FAINT)
    x_TD, dy_TD = bench.tokens(0), bench.tokens(1)

    def is_flat(lines: Tensor) -> bool:
        return bool(
            lines[:, bench.inner].diff().abs().sum() < 1e-2 * lines[:, bench.outer].diff().abs().sum()
        )

    def with_null(name: str, channels: Tensor | slice) -> Reading:
        weights = rig.weights(**matrices)
        weights[name].view(-1)[channels] = layout.nulls[name]
        return bench.run(weights, x_TD, dy_TD)

    for name in layout.nulls:
        fed = {}
        if layout.shapes[name].numel() == bench.width:
            reading = with_null(name, bench.inner)
            taps = {"attention": layout.read(reading.grads, "value"), "mlp": layout.read(reading.grads, "up")}
            fed = {site: None for site, tap in (taps | {"output": reading.y_TD}).items() if is_flat(tap)}
        sites = list(fed)[:1]
        if not sites:
            grads = with_null(name, slice(None)).grads
            is_inside = layout.read(grads, "value").any() and not layout.read(grads, "query").any()
            sites = ["query", "key"] if is_inside else []  # which is which is left to `biases.sort_qk_norms`
        if site := next((site for site in sites if f"{site}_gain" not in layout.slots), None):
            layout.assign(f"{site}_gain", _everything(rig, [name]))
            if "output" in fed:
                wiring.on_stream.add(site)
            wiring.shares_norm |= site == "attention" and "mlp" in fed and "output" not in fed
    # In a sequential block, the MLP reads what attention has written.
    through = {"value": rig.reading(bench.u), "out": bench.w[None]} | {
        s: matrices[s] for s in MLP if s in matrices
    }
    tap = rig.gradient("up", bench.same(bench.u), dy_TD, **through).abs()
    wiring.is_parallel = bool(tap[:, bench.outer].sum() < 1e-3 * tap[:, bench.inner].sum())
    return wiring
