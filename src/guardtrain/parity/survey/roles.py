"""Finds which lines of which parameters fill which slot, by looking for gradients that must be zero.

For example, with the query, key and value matrices all at zero, only the values get a gradient. Each
experiment closes some paths through the block in this way. None depends on the block's activation, mask,
positions or scale, which are not known yet.
"""

import torch
from torch import Tensor

from guardtrain.parity.survey.black_box import BlackBox, PassResult, Unrecognised, is_vector
from guardtrain.parity.survey.config import Wiring
from guardtrain.parity.survey.layout import ATTENTION, BRANCHES, MLP, Layout, SlottedBlock

FAINT = 2.0**-30
"""With its last matrix at this scale, a branch does not change the block's output, and still has gradients."""


def find_roles(box: BlackBox) -> tuple[SlottedBlock, Wiring]:
    """Find the matrices and the gains. Biases are left to `biases.place_biases`."""
    block = SlottedBlock(box, Layout(box.shapes, box.width))
    block.layout.gain_zeros = _find_gains(box)
    readers, writers = _readers_and_writers(block)
    attention, mlp = _split_branches(block, readers, writers)
    _split_attention(block, attention)
    head_size = _find_heads(block)
    _split_mlp(block, mlp)
    return block, _place_gains(block, head_size)


def _find_gains(box: BlackBox) -> dict[str, float]:
    """The vectors that are gains of norms, each with the value at which it multiplies by zero: 0, or -1 if
    zero-centred.

    At that value all channels of the norm's output are alike, so the next matrix's gradient has repeated
    lines.
    """
    weights, x_TD, dy_TD = box.random_weights(), box.tokens(0), box.tokens(1)

    def repeats(**values: float) -> int:
        changed = {name: torch.full_like(weights[name], value) for name, value in values.items()}
        count = torch.zeros((), device=box.device)
        for grad in box.run(weights | changed, x_TD, dy_TD).grads.values():
            for axis in () if is_vector(grad.shape) else range(grad.ndim):
                lines = grad.movedim(axis, 0).flatten(1)[:, :16]
                count += (lines.diff(dim=0).abs().amax(1) <= 1e-4 * lines[1:].abs().amax(1)).sum()
        return int(count)

    usual, gain_zeros = repeats(), {}
    for name, shape in box.shapes.items():
        for zero in (0.0, -1.0) if is_vector(shape) else ():
            count = repeats(**{name: zero}) - shape.numel() / 2
            # A ReLU that a bias has turned off repeats lines too, but also does so further down.
            if count >= usual and count >= repeats(**{name: zero - 0.02}):
                gain_zeros[name] = zero
                break
    return gain_zeros


def _readers_and_writers(block: SlottedBlock) -> tuple[list[str], list[str]]:
    """The matrices that read the residual stream, and the two that write to it. It also finds each one's axis.

    A reader's gradient lies on the channels of the input, and a writer's on those of the output's gradient.
    """
    box, layout = block.box, block.layout
    matrices = {n: w * 1e-4 for n, w in box.random_weights().items() if not is_vector(w.shape)}
    result = box.run(
        block.weights() | matrices, box.tokens(0, box.input_half), box.tokens(1, box.gradient_half)
    )
    readers: list[str] = []
    writers: list[str] = []
    for name in matrices:
        for axis in range(matrices[name].ndim):
            by_channel = result.grads[name].abs().movedim(axis, 0).flatten(1).sum(1)
            for channels, found in ((box.input_half, readers), (box.gradient_half, writers)):
                if len(by_channel) == box.width and by_channel[channels].sum() > 0.9 * by_channel.sum():
                    layout.axes[name] = axis
                    found.append(name)
    if len(writers) != 2:
        raise Unrecognised(
            f"{len(writers)} of its matrices write to the residual stream, where two were expected"
        )
    return readers, writers


def _all_lines(block: SlottedBlock, names: list[str]) -> dict[str, Tensor]:
    layout = block.layout
    sizes = {
        name: layout.shapes[name].numel() // (block.box.width if name in layout.axes else 1) for name in names
    }
    return {name: torch.arange(size, device=block.box.device) for name, size in sizes.items()}


def _select(lines: dict[str, Tensor], is_chosen: Tensor) -> dict[str, Tensor]:
    chosen = is_chosen.split([len(index) for index in lines.values()])
    return {name: index[mask] for (name, index), mask in zip(lines.items(), chosen, strict=True)}


def _gradient(block: SlottedBlock, result: PassResult, lines: dict[str, Tensor]) -> Tensor:
    return torch.cat([block.layout.lines(name, result.grads[name])[index] for name, index in lines.items()])


def _split_branches(
    block: SlottedBlock, readers: list[str], writers: list[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split the readers' lines into attention's and the MLP's. Only attention lets a token see other tokens."""
    box, lines, random = block.box, _all_lines(block, readers), block.box.random_weights()
    middle = box.short // 2
    for out, down in (writers, reversed(writers)):
        weights = block.weights() | {name: random[name] for name in (*readers, out)}
        result = box.run(weights, box.tokens(0), box.at(middle, box.w))
        if box.at(middle, 0 * box.w, result.dx_TD).any():
            block.layout.assign("out", _all_lines(block, [out]))
            block.layout.assign("down", _all_lines(block, [down]))
            is_used = _gradient(block, result, lines).any(1)
            return _select(lines, is_used), _select(lines, ~is_used)
    raise Unrecognised("neither of its branches is an attention")


def _split_attention(block: SlottedBlock, lines: dict[str, Tensor]) -> None:
    """Split attention's lines into queries, keys and values."""
    box, layout, middle = block.box, block.layout, block.box.short // 2
    dy_TD = box.at(middle, box.w)
    # With all three at zero, only the values have a gradient.
    is_value = _gradient(block, block.run(box.tokens(0), dy_TD, **block.random("out")), lines).any(1)
    layout.assign("value", _select(lines, is_value))
    # A token's output depends on its own query, and on the keys of others.
    layout.assign("query", lines := _select(lines, ~is_value))
    x_TD = box.at(middle, box.w, box.tokens(0, box.input_half))
    grad = block.gradient("query", x_TD, box.at(middle, box.u), **block.random(*ATTENTION, scale=0.5)).abs()
    is_query = grad[:, box.input_half].sum(1) < 1e-3 * grad[:, box.gradient_half].sum(1)
    layout.assign("query", _select(lines, is_query))
    layout.assign("key", _select(lines, ~is_query))
    queries, keys, values, outs = map(layout.size, ATTENTION)
    if not keys or keys != values or queries != outs or queries % keys:
        raise Unrecognised(
            f"its attention seems to have {queries} query, {keys} key and {values} value channels"
        )


def _find_heads(block: SlottedBlock) -> int:
    """Return the size of a head, and sort the query heads by the key head that they share."""
    box, layout = block.box, block.layout
    x_TD, dy_TD = box.tokens(0), box.tokens(1)
    is_used = block.gradient(
        "query", x_TD, dy_TD, **block.random("key", "value"), out=block.projection(box.w)
    ).any(1)
    size = int(is_used.sum())
    if not size or not is_used[:size].all() or layout.size("key") % size:
        raise Unrecognised("the channels of a head do not stand together")
    numbers = torch.arange(layout.size("key"), device=box.device) // size + 1.0
    seen = block.gradient("out", box.same(box.u), box.same(box.w), value=block.projection(box.u, numbers))
    groups = (seen @ box.w).abs()
    order = (groups / groups.min()).round().argsort(stable=True)
    for slot in ("query", "out"):
        layout.reorder(slot, order)
    return size


def _split_mlp(block: SlottedBlock, lines: dict[str, Tensor]) -> None:
    """If the MLP is gated, split its lines into `gate` and `up`. Its output is linear in `up`, and curved in `gate`."""
    box, layout = block.box, block.layout
    layout.assign("up", lines)
    count, units = layout.size("up"), layout.size("down")
    if count == units:
        return
    # The first unit's two lines tell how far a gate stands from its partner.
    x_TD, dy_TD = box.same(box.u), box.same(box.w)
    ones = block.projection(box.u, torch.ones(count))
    pair = block.gradient("up", x_TD, dy_TD, up=ones, down=block.projection(box.w)).any(1).nonzero().flatten()
    if count != 2 * units or len(pair) != 2 or units % int(pair[1]):
        raise Unrecognised(f"its MLP seems to read {count} channels for {units} hidden units")
    is_first = torch.arange(count, device=box.device) // pair[1] % 2 == 0
    layout.assign("gate", _select(lines, is_first))
    layout.assign("up", _select(lines, ~is_first))

    def curvature(slot: str, other: str) -> Tensor:
        swept = {slot: block.projection(box.u, torch.tensor([-1.0, 0, 1])), other: ones[:3]}
        low, middle, high = block.gradient("down", x_TD, dy_TD, **swept)[:3] @ box.w
        return (low - 2 * middle + high).abs()

    if curvature("up", "gate") > 2 * curvature("gate", "up"):
        layout.slots["gate"], layout.slots["up"] = layout.slots["up"], layout.slots["gate"]


def _ignores_its_size(block: SlottedBlock, branch: tuple[str, ...]) -> bool:
    """Whether a branch adds as much when its last matrix is smaller, which shows a norm on its output."""
    x_TD, weights, last = block.box.tokens(0), block.random(*branch), branch[-1]
    off, small, large = (
        block.run(x_TD, x_TD, **weights | {last: factor * weights[last]}).y_TD
        for factor in (0, 2.0**-4, 2.0**-2)
    )
    return bool((large - off).norm() < 2 * (small - off).norm())


def _place_gains(block: SlottedBlock, head_size: int) -> Wiring:
    """Find what each norm feeds. With half of its gain at zero, those channels are alike in whatever it feeds."""
    box, layout, wiring = block.box, block.layout, Wiring(head_size)
    matrices = block.random("query", "key", "value", "gate", "up") | block.random("out", "down", scale=FAINT)
    x_TD, dy_TD = box.tokens(0), box.tokens(1)

    def is_flat(lines: Tensor) -> bool:
        return bool(
            lines[:, box.input_half].diff().abs().sum()
            < 1e-2 * lines[:, box.gradient_half].diff().abs().sum()
        )

    def with_zero_gain(name: str, channels: Tensor | slice) -> PassResult:
        weights = block.weights(**matrices)
        weights[name].view(-1)[channels] = layout.gain_zeros[name]
        return box.run(weights, x_TD, dy_TD)

    wiring.normed_after = {name for name, slots in BRANCHES.items() if _ignores_its_size(block, slots)}
    for name in layout.gain_zeros:
        fed = {}
        if layout.shapes[name].numel() == box.width:
            result = with_zero_gain(name, box.input_half)
            tensors = {
                "attention": layout.read(result.grads, "value"),
                "mlp": layout.read(result.grads, "up"),
            }
            fed = {site: None for site, seen in (tensors | {"output": result.y_TD}).items() if is_flat(seen)}
        sites = list(fed)[:1]
        if not sites:
            grads = with_zero_gain(name, slice(None)).grads
            is_inside = layout.read(grads, "value").any() and not layout.read(grads, "query").any()
            sites = ["query", "key"] if is_inside else []  # which is which is left to `biases.sort_qk_norms`
            ended = [each for each in wiring.normed_after if not layout.read(grads, BRANCHES[each][-1]).any()]
            sites += [f"after_{each}" for each in ended]
        if site := next((site for site in sites if f"{site}_gain" not in layout.slots), None):
            layout.assign(f"{site}_gain", _all_lines(block, [name]))
            if "output" in fed:
                wiring.on_stream.add(site)
            wiring.shares_norm |= site == "attention" and "mlp" in fed and "output" not in fed
    # In a sequential block, the MLP reads what attention has written.
    through = {"value": block.projection(box.u), "out": box.w[None]} | {
        s: matrices[s] for s in MLP if s in matrices
    }
    seen = block.gradient("up", box.same(box.u), dy_TD, **through).abs()
    wiring.is_parallel = bool(seen[:, box.gradient_half].sum() < 1e-3 * seen[:, box.input_half].sum())
    return wiring
