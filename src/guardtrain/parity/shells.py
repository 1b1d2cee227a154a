"""Compares what lies around the layers of two models: the embedding, the wiring, the final norm and the head.

That is a model's *shell*. It is run with stubs in the layers' place. Each stub returns a value of our choice, so a
difference in one part does not show in the next.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.compat.pytorch import tree_map_only
from guardtrain.numerics.blocks import named_modules, plain_name, weights_of
from guardtrain.numerics.norms import floats
from guardtrain.parity.capture import Call, Results
from guardtrain.parity.modes import WithoutDropout
from guardtrain.parity.pair import Named
from guardtrain.parity.rerun import rerun, standalone
from guardtrain.parity.result import percent
from guardtrain.parity.survey.readings import alternating, read_norm
from guardtrain.records.story import counted

EMBEDDING, BETWEEN, HEAD = "embedding", "code between the layers", "final norm and head"
Role = tuple[str, torch.Size, int]
"""Of a weight: its part, its shape, and how many others of that shape come before it there."""


class Shell:
    def __init__(
        self,
        model: nn.Module,
        outputs: dict[str, Any],
        call: Call,
        blame: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`outputs` has what each layer returned in that `call`."""
        self._stubbed, self._call, self._blame = _Stubbed(model, outputs), call, blame
        self._like = [floats(output)[0].float() for output in outputs.values()]
        self.is_training, self.weights = model.training, weights_of(self._stubbed.model)
        *inputs, self.output = self.run(self.weights, self.hiddens()).outputs
        self.calls = len(inputs)

    def hiddens(self, scale: float = 1) -> list[Tensor]:
        return [scale * torch.randn_like(each) for each in self._like]

    def run(
        self,
        weights: Named,
        hiddens: Sequence[Tensor],
        grads: dict[int, Tensor] | None = None,
        through: bool = False,
        prepare: Callable[[nn.Module], Any] = nn.Module.eval,
    ) -> Results:
        """The input of each call of a layer and then the model's largest output, if the layers return `hiddens`.

        `grads` are those of some of these outputs. They go `through` the layers unchanged, or else not at all.
        """
        args, kwargs = self._call.inputs
        hiddens = [_laid_out(each, like) for each, like in zip(hiddens, self._like, strict=True)]
        call = replace(self._call, inputs=((hiddens, through, *args), kwargs), output_grads=grads or {})
        state = {f"model.{name}": weight for name, weight in weights.items()}
        with self._blame():
            results = rerun(self._stubbed, state, call, dtype=torch.float32, prepare=prepare)
        results.weight_grads = {n.removeprefix("model."): grad for n, grad in results.weight_grads.items()}
        return results

    def roles(self) -> dict[Role, str]:
        """A tied weight has two. Tables of one shape are told apart by the rows that the input picks."""
        weights, hiddens, found = _random(self.weights), self.hiddens(), dict[Role, str]()
        outputs = self.run(weights, hiddens).outputs
        for part, places in ((EMBEDDING, [0]), (BETWEEN, range(1, self.calls)), (HEAD, [self.calls])):
            grads = self.run(weights, hiddens, {i: torch.randn_like(outputs[i]) for i in places}).weight_grads
            used = {name: grad for name, grad in grads.items() if grad.any()}
            for name in sorted(used, key=lambda n: _rows_used(used[n]) if part == EMBEDDING else 0):
                if part != BETWEEN or name not in found.values():
                    place = part, used[name].shape
                    found[*place, sum(role[:2] == place for role in found)] = name
        return found

    def dropout(self, is_training: bool) -> list[float]:
        with WithoutDropout() as dropout:
            self.run(
                self.weights, self.hiddens(), prepare=lambda copy: dropout.prepare(copy.train(is_training))
            )
        return sorted(dropout.rates)

    def final_norm(self, roles: dict[Role, str]) -> dict[str, str]:
        """What can be read of it. A loss is not linear in its output, and tells nothing."""
        like, hiddens = self._like[-1], self.hiddens()[:-1]
        gain = roles.get((HEAD, like.shape[-1:], 0))
        weights = {name: w * (w.ndim > 1 or name == gain) for name, w in _random(self.weights).items()}
        # Each position gets its own, since a head may have few outputs.
        order = torch.rand_like(like).argsort()

        def response(token: Tensor, state: Named = weights) -> Tensor:
            output = self.run(state, [*hiddens, token.to(like)[order]]).outputs[-1]
            return output.flatten()[: 2**16].cpu().double()

        token = alternating(like.shape[-1])
        if self.output.ndim == 0:
            return {}
        if torch.equal(response(token), response(-token)):
            return {"'s input": "not the last layer's output"}
        found = {"'s input": "the last layer's output"}
        if not (norm := read_norm(response, token)):
            return found | {"": "absent"}
        is_centred = gain and response(token, weights | {gain: 0 * weights[gain]}).any()
        return found | {
            "": norm.kind,
            "'s epsilon": f"{norm.eps:g}",
            "'s gain": "1 + its weight" if is_centred else "its weight",
        }


class _Stubbed(nn.Module):
    def __init__(self, model: nn.Module, outputs: dict[str, Any]) -> None:
        super().__init__()
        tensors = {
            plain_name(name): weight for name, weight in model.named_parameters(remove_duplicate=False)
        }
        self.model, self._tap = standalone(model, tensors, lambda buffer: buffer), SimpleNamespace()
        originals, copies = named_modules(model), named_modules(self.model)
        layers = [originals[name] for name in outputs]
        # A layer that is shared has several names.
        for name, module in model.named_modules(remove_duplicate=False):
            parent, _, child = plain_name(name).rpartition(".")
            if (first := originals.get(plain_name(name), module)) in layers:
                index = layers.index(first)
                setattr(copies[parent], child, _Stub(first, [*outputs.values()][index], index, self._tap))

    def forward(self, hiddens: list[Tensor], through: bool, *args: Any, **kwargs: Any) -> list[Tensor]:
        vars(self._tap).update(hiddens=hiddens, through=through, inputs=[])
        output = max(floats(self.model(*args, **kwargs)), key=Tensor.numel)
        return [*self._tap.inputs, output]


class _Stub(nn.Module):
    """Leaves its input at the `tap`, and returns a value from there in the form of the layer's output."""

    def __init__(self, layer: nn.Module, output: Any, index: int, tap: SimpleNamespace) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _output=output, _index=index, _tap=tap)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, first, tap = floats((args, kwargs))[0], floats(self._output)[0], self._tap
        tap.inputs.append(x)
        y = tap.hiddens[self._index] + tap.through * (x - x.detach())
        return tree_map_only(Tensor, lambda tensor: y if tensor is first else tensor, self._output)


def compare_shells(te: Shell, mine: Shell, tolerance: float) -> tuple[list[str], dict[str, str]]:
    """The differences, and for each weight of the TE model's shell the name of yours."""
    ours, theirs = te.roles(), mine.roles()
    mapping = {name: theirs[role] for role, name in ours.items() if role in theirs}
    counts = [(each.calls, len(each.hiddens())) for each in (te, mine)]
    if counts[0] != counts[1]:
        here, there = (
            counted(n, "layer", "layers") + f" in {calls} calls" * (calls != n) for calls, n in counts
        )
        return [f"The TE model runs {here} and yours {there}"], mapping

    def on_both(scale: float, grad: Tensor | None = None) -> list[Results]:
        weights, hiddens = _random(mine.weights, scale), mine.hiddens(scale)
        same = _random(te.weights, scale) | {name: weights[each] for name, each in mapping.items()}
        return [
            side.run(state, hiddens, {} if grad is None else {te.calls: _laid_out(grad, side.output)}, True)
            for side, state in ((te, same), (mine, weights))
        ]

    # Small values show an epsilon, and large ones a cap.
    runs = [zip(seen.outputs, expected.outputs, strict=True) for seen, expected in map(on_both, (0.02, 2.0))]
    gaps = [
        next(filter(None, (_gap(a, b, tolerance) for a, b in pairs)), "") for pairs in zip(*runs, strict=True)
    ]
    found = [*_unpaired(EMBEDDING, ours, theirs)]
    if gaps[0] and not found:
        found.append(f"The output of the {EMBEDDING} {gaps[0]}")
    between = [*_unpaired(BETWEEN, ours, theirs)]
    if not between and not found:
        between = [f"The input of layer {i} {gap}" for i, gap in enumerate(gaps[:-1]) if i and gap][:1]
    if between:
        return [*found, *(f"{text}. Compare how the layers are chained" for text in between)], mapping
    found += _compare_heads(te, mine, ours, theirs, gaps[-1])

    if not found:
        seen, expected = (each.weight_grads for each in on_both(0.02, torch.randn_like(mine.output)))
        found += [
            f"The outputs agree, but the gradient of {name} {gap}. Look for a detach or a padding_idx"
            for name, my_name in mapping.items()
            if (gap := _gap(seen[name], expected[my_name], 10 * tolerance))
        ][:1]
    rates = [each.dropout(te.is_training) or "off" for each in (te, mine)]
    if rates[0] != rates[1]:
        found.append(f"Outside the layers, dropout is {rates[0]} in the TE model and {rates[1]} in yours")
    return found, mapping


def _compare_heads(
    te: Shell, mine: Shell, ours: dict[Role, str], theirs: dict[Role, str], gap: str
) -> list[str]:
    """What differs after the last layer. The `gap` between the outputs is given only if nothing explains it."""
    found = [*_unpaired(HEAD, ours, theirs)]
    if gap:
        here_norm, there_norm = te.final_norm(ours), mine.final_norm(theirs)
        found += [
            f"The final norm{what} is {value} in the TE model and {there_norm[what]} in yours"
            for what, value in here_norm.items()
            if there_norm.get(what, value) != value
        ]
    are_tied = [len(set(roles.values())) < len(roles) for roles in (ours, theirs)]
    if are_tied[0] != are_tied[1]:
        here, there = ("tied to the embedding" if each else "a weight of its own" for each in are_tied)
        found.append(f"The head is {here} in the TE model and {there} in yours")
    if gap and not found:
        found.append(f"The output of the {HEAD} {gap}")
    return found


def _unpaired(part: str, ours: dict[Role, str], theirs: dict[Role, str]) -> Iterator[str]:
    for roles, other, place in ((ours, theirs, "the TE model"), (theirs, ours, "yours")):
        if odd := [
            f"{name} {list(role[1])}" for role, name in roles.items() if role[0] == part and role not in other
        ]:
            yield f"In the {part}, {', '.join(odd)} of {place} has no partner"


def _gap(ours: Tensor, theirs: Tensor, tolerance: float) -> str:
    """How the two differ, as the end of a sentence, or nothing."""
    if (ours := _laid_out(ours, theirs)).shape != theirs.shape:
        return f"has the shape {list(ours.shape)} in the TE model and {list(theirs.shape)} in yours"
    if (error := (ours - theirs).norm()) <= tolerance * theirs.norm():
        return ""
    factor = (ours * theirs).sum() / ours.square().sum()
    if ours.ndim and (factor * ours - theirs).norm() < tolerance * theirs.norm():
        return f"is {factor:.4g} times as large in your model, on the same weights"
    return f"differs by {percent(float(error / theirs.norm()))} on the same weights"


def is_transposed(tensor: Tensor, like: Tensor) -> bool:
    """One model may put time first, as TE's default is."""
    return tensor.ndim > 1 and tensor.shape != like.shape == tensor.transpose(0, 1).shape


def _laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.transpose(0, 1) if is_transposed(tensor, like) else tensor


def _random(weights: Named, scale: float = 0.02) -> Named:
    return {
        name: scale * torch.randn(w.shape, device=w.device) + 0.5 * (w.ndim == 1)
        for name, w in weights.items()
    }


def _rows_used(grad: Tensor) -> int:
    return int(grad.any(-1).flatten().nonzero().sum())
