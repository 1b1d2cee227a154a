"""Runs a block as a black box, on weights and inputs that an experiment has chosen.

Shape suffixes: T tokens, D model width.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from guardtrain.numerics.blocks import plain_name
from guardtrain.numerics.norms import floats
from guardtrain.parity.calling import Arrange
from guardtrain.parity.capture import Call, Results, map_tensors
from guardtrain.parity.cutting import Cut, indices_in
from guardtrain.parity.modes import Dropout, WithoutDropout
from guardtrain.parity.rerun import Refusal, rerun

_SHORT = 8
_POOL = 100_003
"""Larger tensors repeat this many random numbers. It is prime, so that no two rows are alike."""


class Unrecognised(Exception):
    """The module is not made of one attention and one MLP. The text says what was found instead."""


@dataclass
class PassResult:
    """The output, the input's gradient and the weights' gradients of one pass, and the dropout that it skipped."""

    y_TD: Tensor
    dx_TD: Tensor
    grads: dict[str, Tensor]
    dropouts: list[Dropout]


class _Completed(nn.Module):
    """Makes a block of one `branch`, with a plain one in the place of the other."""

    def __init__(self, branch: nn.Module, stand_in: str, width: int) -> None:
        super().__init__()
        self.branch, self._has_attention = branch, stand_in == "attention"
        shapes = [(12 if self._has_attention else 4, width), (width, 4)]
        self.stand_in = nn.ParameterList(torch.empty(shape, device="meta") for shape in shapes)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        first, last = self.stand_in
        if self._has_attention:
            query, key, value = F.linear(x, first).chunk(3, -1)
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + F.linear(mixed, last)
        x = x + floats(self.branch(x, *args, **kwargs))[0]
        return x if self._has_attention else x + F.linear(F.silu(F.linear(x, first)), last)


class BlackBox:
    """A block that can be run on any weights and tokens. Every pass is in fp32, uncompiled and without dropout.

    The channels are split at random into an `input_half` and a `gradient_half`. With the input on one and the
    output's gradient on the other, what passes along the residual connection cannot be mistaken for what
    passes through a branch. Experiments use `short` sequences, and `long` ones for the mask and for RoPE.
    """

    def __init__(
        self,
        module: nn.Module,
        arrange: Arrange,
        buffers: Mapping[str, Tensor],
        call: Call,
        device: torch.device,
        longest: int,
        stand_in: str | None = None,
    ) -> None:
        """A module that is only an MLP needs a `stand_in` for `attention`, and the other way round."""
        first = next(iter(floats(call.inputs)), None)
        if first is None or first.ndim != 3 or first.shape[2] < 8:
            raise Unrecognised("its input is not a batch of sequences that are at least 8 wide")
        module, self._prefix = (
            (_Completed(module, stand_in, first.shape[2]), "branch.") if stand_in else (module, "")
        )
        self._module, self._arrange, self._buffers, self._call = module, arrange, buffers, call
        self.device, self.width = device, first.shape[2]
        self.shapes = {
            plain_name(n).removeprefix(self._prefix): w.shape for n, w in module.named_parameters()
        }
        order = torch.randperm(self.width, generator=torch.Generator().manual_seed(0)).to(device)
        size = self.width // 4 * 2
        self.input_half, self.gradient_half = order[:size], order[size : 2 * size]
        self.u, self.w = self._signs(self.input_half), self._signs(self.gradient_half)
        """Two orthogonal tokens, `u` on the input half and `w` on the gradient half. Each has a mean of 0 and
        a mean square of 1, so a norm leaves it as it is."""
        self._find_sequences(first.shape, longest)

    def _signs(self, channels: Tensor) -> Tensor:
        token = torch.zeros(self.width, device=self.device)
        token[channels[0::2]], token[channels[1::2]] = 1.0, -1.0
        return token * math.sqrt(self.width / len(channels))

    def noise(self, seed: int, *shape: int) -> Tensor:
        count = math.prod(shape)
        pool = torch.randn(min(count, _POOL), generator=torch.Generator().manual_seed(seed), device="cpu")
        return pool.to(self.device).repeat(count // _POOL + 1)[:count].view(shape)

    def tokens(self, seed: int, channels: Tensor | None = None, count: int | None = None) -> Tensor:
        """Random tokens. Those on some `channels` have mean 0, so that a LayerNorm leaves the others empty."""
        count = count or self.short
        if channels is None:
            return self.noise(seed, count, self.width)
        values = self.noise(seed, count, len(channels))
        tokens = torch.zeros(count, self.width, device=self.device)
        tokens[:, channels] = values - values.mean(1, keepdim=True)
        return tokens

    def at(self, position: int, token: Tensor, others: Tensor | None = None) -> Tensor:
        """`others`, or else a short sequence of zeros, with `token` in one place."""
        tokens = torch.zeros(self.short, self.width, device=self.device) if others is None else others.clone()
        tokens[position] = token
        return tokens

    def same(self, token: Tensor) -> Tensor:
        """A short sequence that has `token` at every position."""
        return token.expand(self.short, -1)

    def random_weights(self) -> dict[str, Tensor]:
        """Weights for a block of which nothing is known. Under them no gain is zero, and no path is closed."""
        return {
            name: torch.full(shape, 0.5, device=self.device)
            if is_vector(shape)
            else self.noise(seed, *shape) * (0.5 / math.sqrt(self.width))
            for seed, (name, shape) in enumerate(self.shapes.items(), 100)
        }

    def run(
        self, weights: Mapping[str, Tensor], x_TD: Tensor, dy_TD: Tensor, training: bool = False
    ) -> PassResult:
        """One forward pass on `x_TD`, and one backward pass from the output gradient `dy_TD`."""

        def batched(tokens_TD: Tensor) -> Tensor:
            batch = tokens_TD.expand(self._samples, -1, -1)
            return (batch.transpose(0, 1) if self.time_first else batch).contiguous()

        def sample(batch: Tensor) -> Tensor:
            return batch[:, 0] if self.time_first else batch[0]

        def prepare(copy: nn.Module) -> None:
            copy.train(training)
            dropout.prepare(copy)

        x, hidden = batched(x_TD), floats(self._call.inputs)[0]
        cut = self._cut and replace(self._cut, tokens=len(x_TD))
        inputs = map_tensors(lambda t: x if t is hidden else cut(t) if cut else t, self._call.inputs)
        call = Call(inputs, {}, self._call.device, None, output_grads={0: batched(dy_TD) / self._samples})
        call.results = Results([], {0: x})
        dropout = WithoutDropout()
        with torch.compiler.set_stance("force_eager"), dropout:
            results = rerun(
                self._module,
                {
                    prefix + n: t
                    for n, t in {**self._buffers, **weights}.items()
                    for prefix in {"", self._prefix}
                },
                call,
                dtype=torch.float32,
                device=self.device,
                arrange=self._arrange,
                prepare=prepare,
            )
        if results.outputs[0].shape != x.shape:
            raise Unrecognised("its output has another shape than its input")
        dx_TD = sample(results.input_grads[0]) * self._samples
        grads = {name.removeprefix(self._prefix): grad for name, grad in results.weight_grads.items()}
        return PassResult(sample(results.outputs[0]), dx_TD, grads, dropout.seen)

    def _find_sequences(self, shape: torch.Size, longest: int) -> None:
        """Find the axis along which tokens see each other, and the least input that the block accepts."""
        weights, reason = self.random_weights(), "no token of its input sees another"
        for way in self._ways(shape):
            self.time_first, self._cut, self._samples, self.short = way
            middle = self.short // 2
            if self._cut and not self._may_cut(replace(self._cut, tokens=self.short)):
                continue
            try:
                dx_TD = self.run(weights, self.tokens(0), self.at(middle, self.w)).dx_TD
            except (Unrecognised, Refusal) as error:
                reason = str(error) if isinstance(error, Unrecognised) else f"it raises {error}"
                reason += " on 8 tokens, and the example is too short to do with fewer" * (max(shape[:2]) < 4)
                continue
            if self.at(middle, 0 * self.w, dx_TD).any():
                is_free = self.short == _SHORT
                length = self._cut.length if self._cut and is_free else None
                self.long = max(self.short, min(length or 0, longest))
                return
        raise Unrecognised(reason)

    def _may_cut(self, cut: Cut) -> bool:
        """Indices are cut only as [batch, length], and only if they stay within the sequence."""
        return cut.is_safe_for(self._call.inputs) and (
            not self.time_first or not indices_in(self._call.inputs)
        )

    @staticmethod
    def _ways(shape: torch.Size) -> Iterator[tuple[bool, Cut | None, int, int]]:
        """Ways to call the block: whether time comes first, how its other inputs are cut, and the samples and
        tokens to give."""
        usual, swapped = Cut(shape[0], shape[1], 1, None), Cut(shape[1], shape[0], 1, None)
        orders = [(False, usual), (True, swapped if shape[0] > shape[1] else usual), (True, swapped)]
        yield from ((time_first, cut, 1, _SHORT) for time_first, cut in orders)
        for time_first, cut in orders:
            if cut.length and cut.length >= 4:
                yield time_first, cut, 1, cut.length
                yield time_first, None, cut.batch, cut.length


def is_vector(shape: torch.Size) -> bool:
    return shape.numel() == max(shape, default=1)
