"""Where a block keeps each of the weights that every transformer block has, whatever it calls them.

A *slot* is one such weight by its role: `query`, `key`, `value`, `out`, `gate`, `up` and `down`; the bias of
each, as in `query_bias`; and the gain and shift of each norm, as in `mlp_gain`.

A *line* is a row or a column of a matrix, whichever is as long as the model is wide. Each hidden unit has
one. The lines of a vector are its elements. A fused QKV parameter holds lines of three slots, perhaps
interleaved, and one slot may be spread over several parameters.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from guardtrain.parity.survey.black_box import BlackBox, PassResult

ATTENTION, MLP = ("query", "key", "value", "out"), ("gate", "up", "down")
BRANCHES: dict[str, tuple[str, ...]] = {"attention": ATTENTION, "mlp": MLP}
BRANCH_WORDS = {"attention": "attention", "mlp": "the MLP"}


@dataclass(frozen=True)
class Piece:
    """The lines of one slot that lie in one parameter."""

    name: str
    lines: Tensor
    places: Tensor
    """Where those lines stand in the slot."""


class Layout:
    def __init__(self, shapes: Mapping[str, torch.Size], width: int) -> None:
        self.shapes, self.width = dict(shapes), width
        self.axes: dict[str, int] = {}
        """For each matrix, the axis that is as long as the model is wide. All its other axes count lines."""
        self.gain_zeros: dict[str, float] = {}
        """For each gain, the value that stands for zero: 0, or -1 if it is zero-centred."""
        self.slots: dict[str, list[Piece]] = {}

    def lines(self, name: str, tensor: Tensor) -> Tensor:
        """The parameter `name`, or its gradient, with one line in each row."""
        return tensor.movedim(self.axes[name], -1).flatten(0, -2) if name in self.axes else tensor.flatten()

    def assign(self, slot: str, lines: Mapping[str, Tensor]) -> None:
        """Let the slot be these lines of these parameters, in this order."""
        self.slots[slot], start = [], 0
        for name, index in lines.items():
            if len(index):
                places = torch.arange(start, start + len(index), device=index.device)
                self.slots[slot].append(Piece(name, index, places))
                start += len(index)

    def reorder(self, slot: str, order: Tensor) -> None:
        """Line `order[i]` of the slot becomes its line `i`."""
        places = order.argsort()
        self.slots[slot] = [Piece(p.name, p.lines, places[p.places]) for p in self.slots[slot]]

    def size(self, slot: str) -> int:
        return sum(len(piece.lines) for piece in self.slots.get(slot, ()))

    def names(self, *slots: str) -> list[str]:
        return list(dict.fromkeys(piece.name for slot in slots for piece in self.slots.get(slot, ())))

    @property
    def others(self) -> list[str]:
        """The parameters that fill no slot."""
        known = self.names(*self.slots)
        return [name for name in self.shapes if name not in known]

    def is_zero_centred(self, slot: str) -> bool:
        return any(self.gain_zeros[name] for name in self.names(slot))

    def read(self, tensors: Mapping[str, Tensor], slot: str) -> Tensor:
        """One slot's lines, gathered from the block's weights or gradients."""
        parts = [(piece, self.lines(piece.name, tensors[piece.name])) for piece in self.slots[slot]]
        whole = parts[0][1].new_empty(self.size(slot), *parts[0][1].shape[1:])
        for piece, lines in parts:
            whole[piece.places.to(whole.device)] = lines[piece.lines.to(whole.device)].to(whole.dtype)
        return whole

    def write(self, tensors: dict[str, Tensor], slot: str, values: Tensor) -> None:
        """Put `values` into the slot's first lines. Parameters that `tensors` lacks start as zeros."""
        is_whole = len(values) == self.size(slot)
        for piece in self.slots[slot]:
            if piece.name not in tensors:
                tensors[piece.name] = values.new_zeros(self.shapes[piece.name])
            lines, places = piece.lines.to(values.device), piece.places.to(values.device)
            if not is_whole:
                lines, places = lines[places < len(values)], places[places < len(values)]
            target, axis = tensors[piece.name], self.axes.get(piece.name)
            target = target if axis is None else target.movedim(axis, -1)
            index = torch.unravel_index(lines, target.shape if axis is None else target.shape[:-1])
            target[index] = values[places].to(target.dtype)

    def fits(self, other: "Layout") -> bool:
        """Whether every weight of each has a partner in the other."""
        same_slots = {s: self.size(s) for s in self.slots} == {s: other.size(s) for s in other.slots}
        return same_slots and not self.others and not other.others

    def translate(self, tensors: Mapping[str, Tensor], other: "Layout") -> dict[str, Tensor]:
        """Weights or gradients as `other` keeps them. A parameter for which some are missing is left out."""
        translated: dict[str, Tensor] = {}
        missing = [slot for slot in self.slots if not tensors.keys() >= set(self.names(slot))]
        for slot in self.slots:
            if slot not in missing:
                other.write(translated, slot, self.read(tensors, slot))
        return {name: tensor for name, tensor in translated.items() if name not in other.names(*missing)}


@dataclass
class SlottedBlock:
    """A black box whose weights are set by slot, as in `block.run(x, dy, value=...)`."""

    box: BlackBox
    layout: Layout

    def weights(self, **slots: Tensor) -> dict[str, Tensor]:
        """What is not given is zero, except that gains are one."""
        layout = self.layout
        weights = {name: torch.zeros(shape, device=self.box.device) for name, shape in layout.shapes.items()}
        for name in layout.gain_zeros:
            weights[name] += 1
        for slot, values in slots.items():
            if slot in layout.slots:
                layout.write(weights, slot, values)
        for name, zero in layout.gain_zeros.items():
            weights[name] += zero
        return weights

    def run(self, x_TD: Tensor, dy_TD: Tensor, /, **slots: Tensor) -> PassResult:
        return self.box.run(self.weights(**slots), x_TD, dy_TD)

    def gradient(self, slot: str, x_TD: Tensor, dy_TD: Tensor, /, **slots: Tensor) -> Tensor:
        return self.layout.read(self.run(x_TD, dy_TD, **slots).grads, slot)

    def random(self, *slots: str, scale: float = 1.0) -> dict[str, Tensor]:
        """Matrices under which every activation is about `scale`. Each slot gets the same in any block."""
        box, matrices = self.box, {}
        for slot in slots:
            if size := self.layout.size(slot):
                inputs = size if slot in ("out", "down") else box.width
                seed = (*ATTENTION, *MLP).index(slot) + 10
                matrices[slot] = box.noise(seed, size, box.width) * (scale * inputs**-0.5)
        return matrices

    def projection(self, token: Tensor, values: Tensor | float = 1.0) -> Tensor:
        """Lines of a matrix that map `token` to `values`. Given the box's `u`, they map its `w` to zero, and
        the reverse."""
        return torch.as_tensor(values, device=token.device).reshape(-1, 1) * token / self.box.width
