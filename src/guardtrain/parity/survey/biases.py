"""Finds the slots of biases and of the QK norms' gains, which no zero gradient reveals.

By now the block's config is known, so `run_config` can predict what each slot would do. Each vector is given
to the slot whose prediction fits it best.
"""

import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from guardtrain.parity.survey.config import STREAM_SITES, BlockConfig, run_config
from guardtrain.parity.survey.layout import ATTENTION, MLP, Piece, SlottedBlock

MAX_RESIDUAL = 0.02
"""A larger `residual` is a real difference. The rounding of TF32 and of 16-bit RoPE tables stays below it."""
Candidate = dict[str, tuple[Tensor, Tensor]]
"""One thing that a vector might be: for each of some slots, the vector's lines and their places in it."""


def random_vectors(block: SlottedBlock, *slots: str) -> dict[str, Tensor]:
    """Gains around one, and biases around zero."""
    return {
        slot: 0.3 * block.box.noise(sum(slot.encode()), size) + slot.endswith("gain")
        for slot in slots
        if (size := block.layout.size(slot)) and slot not in (*ATTENTION, *MLP)
    }


def place_biases(block: SlottedBlock, config: BlockConfig) -> None:
    """Give each vector that is not a gain to the slots whose predicted gradient is most like its real one."""
    box, layout = block.box, block.layout
    vectors = [name for name in layout.others if name not in layout.axes and name not in layout.gain_zeros]
    if not vectors:
        return
    sizes = _possible(block, config)
    # If the config does not describe the block, its predictions are poor, so any best match is accepted.
    least = (
        0.3
        if max(residual(block, config, branch).norm() for branch in (ATTENTION, MLP)) < MAX_RESIDUAL
        else -2
    )
    weights = block.random(*ATTENTION, *MLP) | random_vectors(
        block, *(f"{site}_gain" for site in STREAM_SITES)
    )
    x_TD, dy_TD = box.tokens(0), box.tokens(1)
    seen = block.run(x_TD, dy_TD, **weights).grads
    zeros = {slot: torch.zeros(size, device=box.device, requires_grad=True) for slot, size in sizes.items()}
    with torch.enable_grad():
        y_TD = run_config(config, weights | zeros, x_TD)
        expected = dict(zip(zeros, torch.autograd.grad(y_TD, [*zeros.values()], dy_TD), strict=True))
    negligible = 0.02 * expected["query_bias"].abs().mean()

    def likeness(name: str, candidate: Candidate) -> float:
        ours = torch.cat([seen[name].flatten()[lines] for lines, _ in candidate.values()])
        theirs = torch.cat([expected[slot][places] for slot, (_, places) in candidate.items()])
        if max(ours.abs().mean(), theirs.abs().mean()) < negligible:
            return 0.9  # a softmax ignores the bias of keys
        return round(float(F.cosine_similarity(ours, theirs, 0, eps=1e-30)), 4)

    options = [
        (likeness(name, candidate), name, candidate)
        for name, candidate in itertools.product(vectors, _candidates(block, sizes))
        if layout.shapes[name].numel() == sum(len(lines) for lines, _ in candidate.values())
    ]
    taken = {slot: torch.zeros(size, dtype=torch.bool, device=box.device) for slot, size in sizes.items()}
    for score, name, candidate in sorted(options, key=lambda option: -option[0]):
        is_free = not any(taken[slot][places].any() for slot, (_, places) in candidate.items())
        if score > least and name in vectors and is_free:
            vectors.remove(name)
            for slot, (lines, places) in candidate.items():
                taken[slot][places] = True
                layout.slots.setdefault(slot, []).append(Piece(name, lines, places))
    for slot in (slot for slot, places in taken.items() if not places.all()):
        layout.slots.pop(slot, None)


def _possible(block: SlottedBlock, config: BlockConfig) -> dict[str, int]:
    """The size of each bias and shift that a block with this config could have."""
    layout = block.layout
    # Side by side, the two last biases do the same. A single one is then taken for the MLP's, as in GPT-J.
    sizes = {f"{slot}_bias": layout.size(slot) for slot in (*MLP, *ATTENTION) if slot in layout.slots}
    sizes |= {"out_bias": block.box.width, "down_bias": block.box.width}
    for site in (*STREAM_SITES, "query", "key"):
        norm = config.norms.get(site if site in STREAM_SITES else "qk")
        if norm and norm.is_centred and (size := layout.size(f"{site}_gain")):
            sizes[f"{site}_shift"] = size
    return sizes


def _candidates(block: SlottedBlock, sizes: dict[str, int]) -> list[Candidate]:
    """What one vector could be: the bias of a whole fused matrix, or of one slot."""
    by_matrix: dict[str, Candidate] = {}
    for slot in ("query", "key", "value", "gate", "up"):
        for piece in block.layout.slots.get(slot, ()):
            by_matrix.setdefault(piece.name, {})[f"{slot}_bias"] = piece.lines, piece.places
    wholes = {slot: torch.arange(size, device=block.box.device) for slot, size in sizes.items()}
    return [*by_matrix.values(), *({slot: (whole, whole)} for slot, whole in wholes.items())]


def sort_qk_norms(block: SlottedBlock, config: BlockConfig) -> None:
    """Find which gain is the queries', and whether the norm comes before RoPE."""
    layout, norm = block.layout, config.norms.get("qk")
    if norm is None:
        return
    if not norm.is_centred and "query_gain" not in layout.slots:  # a rotation makes no difference to this one
        return
    as_found, options = dict(layout.slots), []
    is_pair = "key_gain" in as_found
    swaps = (
        [{}, {"query_gain": as_found["key_gain"], "key_gain": as_found["query_gain"]}] if is_pair else [{}]
    )
    for swap, before in itertools.product(swaps, (True, False) if config.rope else (None,)):
        layout.slots = as_found | swap
        if not any(layout.size(slot) % max(layout.size(f"{slot}_gain"), 1) for slot in ("query", "key")):
            options.append(
                (
                    float(residual(block, replace(config, qk_norm_before_rope=before), ATTENTION).norm()),
                    swap,
                    before,
                )
            )
    least = min((error for error, _, _ in options), default=0.0)
    # Where only the product of the gains matters, they stay in the order of the parameters.
    _, swap, config.qk_norm_before_rope = next(
        (o for o in options if o[0] <= 1.2 * least + 1e-3), (0, {}, None)
    )
    layout.slots = as_found | swap


def residual(block: SlottedBlock, config: BlockConfig, branch: tuple[str, ...]) -> Tensor:
    """The block's output minus its config's, with one branch turned on, as a share of that branch's effect."""
    inside = ("query", "key") if branch == ATTENTION else ()
    vectors = [f"{slot}_bias" for slot in branch]
    vectors += [f"{site}_{kind}" for site in (*STREAM_SITES, *inside) for kind in ("gain", "shift")]
    rest = random_vectors(block, *vectors)
    weights = block.random(*branch, scale=1.5) | rest
    x_TD = block.box.tokens(2)
    expected = run_config(config, weights, x_TD)
    effect = (expected - run_config(config, rest, x_TD)).norm()
    return ((block.run(x_TD, x_TD, **weights).y_TD - expected) / effect).cpu()
