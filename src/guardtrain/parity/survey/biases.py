"""Places the weights that only the whole function can tell apart, by comparing the block with its form."""

import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from guardtrain.parity.survey.form import STREAM_SITES, Form
from guardtrain.parity.survey.layout import ATTENTION, MLP, Piece, Rig
from guardtrain.parity.survey.model import block

MISFIT = 0.02
"""TF32 and 16-bit RoPE tables stay under this share of a branch's effect."""
Candidate = dict[str, tuple[Tensor, Tensor]]
"""One thing that a vector might be: for each of some slots, the vector's lines and their places in it."""


def random_vectors(rig: Rig, *slots: str) -> dict[str, Tensor]:
    """Gains around one, and biases around zero."""
    return {
        slot: 0.3 * rig.bench.noise(sum(slot.encode()), size) + slot.endswith("gain")
        for slot in slots
        if (size := rig.layout.size(slot)) and slot not in (*ATTENTION, *MLP)
    }


def place_biases(rig: Rig, form: Form) -> None:
    """Give each vector that is no gain to the slots whose gradient is most like its own."""
    bench, layout = rig.bench, rig.layout
    vectors = [name for name in layout.others if name not in layout.axes and name not in layout.nulls]
    if not vectors:
        return
    sizes = _possible(rig, form)
    # Where the form fails, so do the gradients that it expects, and the likeliest place has to do.
    least = 0.3 if max(misfit(rig, form, branch).norm() for branch in (ATTENTION, MLP)) < MISFIT else -2
    weights = rig.random(*ATTENTION, *MLP) | random_vectors(rig, *(f"{site}_gain" for site in STREAM_SITES))
    x_TD, dy_TD = bench.tokens(0), bench.tokens(1)
    seen = rig.run(x_TD, dy_TD, **weights).grads
    zeros = {slot: torch.zeros(size, device=bench.device, requires_grad=True) for slot, size in sizes.items()}
    with torch.enable_grad():
        y_TD = block(form, weights | zeros, x_TD)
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
        for name, candidate in itertools.product(vectors, _candidates(rig, sizes))
        if layout.shapes[name].numel() == sum(len(lines) for lines, _ in candidate.values())
    ]
    taken = {slot: torch.zeros(size, dtype=torch.bool, device=bench.device) for slot, size in sizes.items()}
    for score, name, candidate in sorted(options, key=lambda option: -option[0]):
        is_free = not any(taken[slot][places].any() for slot, (_, places) in candidate.items())
        if score > least and name in vectors and is_free:
            vectors.remove(name)
            for slot, (lines, places) in candidate.items():
                taken[slot][places] = True
                layout.slots.setdefault(slot, []).append(Piece(name, lines, places))
    for slot in (slot for slot, places in taken.items() if not places.all()):
        layout.slots.pop(slot, None)


def _possible(rig: Rig, form: Form) -> dict[str, int]:
    layout = rig.layout
    # Side by side, the two last biases do the same. A single one is then taken for the MLP's, as in GPT-J.
    sizes = {f"{slot}_bias": layout.size(slot) for slot in (*MLP, *ATTENTION) if slot in layout.slots}
    sizes |= {"out_bias": rig.bench.width, "down_bias": rig.bench.width}
    for site in (*STREAM_SITES, "query", "key"):
        norm = form.norms.get(site if site in STREAM_SITES else "qk")
        if norm and norm.is_centred and (size := layout.size(f"{site}_gain")):
            sizes[f"{site}_shift"] = size
    return sizes


def _candidates(rig: Rig, sizes: dict[str, int]) -> list[Candidate]:
    """The bias of all lines of a matrix, or of one slot."""
    by_matrix: dict[str, Candidate] = {}
    for slot in ("query", "key", "value", "gate", "up"):
        for piece in rig.layout.slots.get(slot, ()):
            by_matrix.setdefault(piece.name, {})[f"{slot}_bias"] = piece.lines, piece.places
    wholes = {slot: torch.arange(size, device=rig.bench.device) for slot, size in sizes.items()}
    return [*by_matrix.values(), *({slot: (whole, whole)} for slot, whole in wholes.items())]


def sort_qk_norms(rig: Rig, form: Form) -> None:
    """Find which gain is the queries', whether the norm comes before RoPE, and whether it sums or averages."""
    layout, norm = rig.layout, form.norms.get("qk")
    if norm is None:
        return
    if not norm.is_centred and "query_gain" not in layout.slots:  # a rotation makes no difference to this one
        forms = [
            replace(form, norms=form.norms | {"qk": replace(norm, summed=n)})
            for n in (1, form.wiring.head_size)
        ]
        form.norms = min(forms, key=lambda each: float(misfit(rig, each, ATTENTION).norm())).norms
        return
    as_found, options = dict(layout.slots), []
    is_pair = "key_gain" in as_found
    swaps = (
        [{}, {"query_gain": as_found["key_gain"], "key_gain": as_found["query_gain"]}] if is_pair else [{}]
    )
    for swap, before in itertools.product(swaps, (True, False) if form.rope else (None,)):
        layout.slots = as_found | swap
        if not any(layout.size(slot) % max(layout.size(f"{slot}_gain"), 1) for slot in ("query", "key")):
            options.append(
                (
                    float(misfit(rig, replace(form, qk_norm_before_rope=before), ATTENTION).norm()),
                    swap,
                    before,
                )
            )
    least = min((error for error, _, _ in options), default=0.0)
    # Where only the product of the gains matters, they stay in the order of the parameters.
    _, swap, form.qk_norm_before_rope = next(
        (o for o in options if o[0] <= 1.2 * least + 1e-3), (0, {}, None)
    )
    layout.slots = as_found | swap


def misfit(rig: Rig, form: Form, branch: tuple[str, ...]) -> Tensor:
    """How far the block is from its form with only one branch at work, as a share of that branch's effect."""
    inside = ("query", "key") if branch == ATTENTION else ()
    vectors = [f"{slot}_bias" for slot in branch]
    vectors += [f"{site}_{kind}" for site in (*STREAM_SITES, *inside) for kind in ("gain", "shift")]
    rest = random_vectors(rig, *vectors)
    weights = rig.random(*branch, scale=1.5) | rest
    x_TD = rig.bench.tokens(2)
    expected = block(form, weights, x_TD)
    effect = (expected - block(form, rest, x_TD)).norm()
    return ((rig.run(x_TD, x_TD, **weights).y_TD - expected) / effect).cpu()
