"""Compares two whole models: layer by layer, and then what lies around the layers.

Each pair of layers gets the arguments that its own model gives it. The rest of a model is its *shell*: the embedding
before the layers, and the final norm and the head after them. It is run with stubs in the layers' place.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.compat.pytorch import tree_map_only
from guardtrain.errors import InputError
from guardtrain.numerics.blocks import named_modules, plain_name
from guardtrain.numerics.norms import floats
from guardtrain.parity.calling import Arguments, with_own_cache
from guardtrain.parity.capture import Call, Results
from guardtrain.parity.layers import COPY, Layers, must_run
from guardtrain.parity.pair import Named, Settings, weights_of
from guardtrain.parity.rerun import rerun, standalone
from guardtrain.parity.result import Parity
from guardtrain.parity.survey.config import Norm
from guardtrain.parity.survey.readings import read_norm

_MATRICES = 4
"""A layer has at least so many: two in attention, and two in the MLP."""
_PARTS = "embedding", "final norm and head"
Role = tuple[str, torch.Size, int]
"""Of a weight of the shell: its part, its shape, and how many others of that shape come before it there."""


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost members of its lists that are large enough, or without lists such children."""
    large = {
        n: m
        for n, m in named_modules(model).items()
        if n and sum(w.ndim > 1 for w in m.parameters()) >= _MATRICES
    }
    listed = [name for name in large if name.rpartition(".")[2].isdigit()] or [
        n for n in large if "." not in n
    ]
    return {name: large[name] for name in listed if not any(other.startswith(f"{name}.") for other in listed)}


def compare_models(
    te_model: nn.Module, my_model: nn.Module, others: dict[str, Arguments], settings: Settings
) -> Parity:
    """`others` has each side's arguments, under `live` and `reference`."""
    first = next(te_model.parameters())
    te = _Model(te_model, others["live"], first, "The TE model", "te_kwargs")
    mine = _Model(my_model, others["reference"], first, "Your model", "block_kwargs")
    found = [f"The TE model runs {len(te.calls)} layers and yours {len(mine.calls)}"] * (
        len(te.calls) != len(mine.calls)
    )
    results: dict[str, Parity] = {}
    for (name, ours), (my_name, theirs) in zip(te.calls.items(), mine.calls.items(), strict=False):
        x, block = theirs.x, mine.layers[my_name]
        if (
            x.shape != ours.x.shape == x.transpose(0, 1).shape
        ):  # the TE model puts time first, as TE's default is
            x, block = x.transpose(0, 1).contiguous(), _Transposed(block)
        arguments = {"live": ours.others, "reference": theirs.others}
        results[name] = Layers(te.layers[name], block, x.to(first.dtype), arguments, settings).compare()

    having: dict[str, list[str]] = defaultdict(list)
    for name, result in results.items():
        for text in result.differences:
            having[text].append(name)
    around, mapping = _compare_shells(te, mine, 5e-3 if first.is_cuda or settings.matmul else 1e-4)
    matters = bool(found or around) or any(each.matters for each in results.values())
    found += [f"{_which(names, list(results))}: {text}" for text, names in having.items()] + around

    weights = {name: mine.weights[my_name].detach() for name, my_name in mapping.items()}
    weights |= {f"{layer}.{n}": w for layer, each in results.items() for n, w in (each.weights or {}).items()}
    everything = dict(te_model.named_parameters(remove_duplicate=False))
    by_identity = {id(everything[name]): weight for name, weight in weights.items() if name in everything}
    whole = {name: by_identity[id(w)] for name, w in everything.items() if id(w) in by_identity}
    is_whole = len(whole) == len(everything)
    common = [each.fixes for each in results.values()]
    fixes = {
        name: value
        for name, value in common[0].items()
        if all(each.get(name, ...) == value for each in common)
    }
    if found:
        note = (
            "As it is, the TE model would train otherwise" if matters else "That is less than bf16's rounding"
        )
        was_compared = all(each.was_compared for each in results.values())
        return Parity(
            False, tuple(found), fixes, whole if is_whole else None, (note,), was_compared, matters, results
        )
    is_same = all(torch.equal(w.to(everything[name]), everything[name]) for name, w in whole.items())
    notes = (
        f"The embedding, {len(results)} layers, the final norm and the head agree",
        *[COPY] * (not is_same),
    )
    return Parity(True, weights=whole if is_whole else None, notes=notes, layers=results)


def _which(names: list[str], everyone: list[str]) -> str:
    if names == everyone and names[1:]:
        return "In every layer"
    start = everyone.index(names[0])
    is_run = len(names) > 2 and names == everyone[start : start + len(names)]
    return f"In {names[0]} to {names[-1]}" if is_run else f"In {', '.join(names)}"


class _Transposed(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return floats(self.block(x.transpose(0, 1), *args, **kwargs))[0].transpose(0, 1)


class _Model:
    """One side: what each of its layers was called with, and its shell."""

    def __init__(self, model: nn.Module, arguments: Arguments, like: Tensor, name: str, option: str) -> None:
        self.layers, self.calls = layers_of(model), dict[str, SimpleNamespace]()
        self._call, self._blame = Call(arguments, {}, like.device, None), partial(must_run, name, option)

        def before(layer: str, _: nn.Module, args: Any, kwargs: Any) -> None:
            args, kwargs = with_own_cache(args, kwargs)
            x = args[0] if args else kwargs.pop(next(iter(kwargs)))
            self.calls.setdefault(layer, SimpleNamespace(x=x.clone(), others=(args[1:], kwargs)))

        def prepare(copy: nn.Module) -> None:
            for layer, module in layers_of(copy.eval()).items():
                module.register_forward_pre_hook(partial(before, layer), with_kwargs=True)
                module.register_forward_hook(lambda _, args, y, n=layer: setattr(self.calls[n], "output", y))

        with self._blame():
            rerun(model, weights_of(model), self._call, dtype=like.dtype, prepare=prepare)
        if not self.calls:
            raise InputError(f"{name} calls no transformer layers from a list. Check each layer by itself.")
        self.hidden = next(iter(self.calls.values())).x.float()
        self._shell = _Shell(model, self.calls)
        self.weights = weights_of(self._shell.model)

    def run(self, weights: Named, hidden: Tensor, gradient_of: int | None = None) -> Results:
        """The outputs are the first layer's input, and what the model returns if that layer gives `hidden`."""
        args, kwargs = self._call.inputs
        hidden = hidden if hidden.shape == self.hidden.shape else hidden.transpose(0, 1)
        call = replace(self._call, inputs=((hidden, *args), kwargs))
        state = {f"model.{name}": weight for name, weight in weights.items()}
        with self._blame():
            results = rerun(self._shell, state, call, dtype=torch.float32, prepare=nn.Module.eval)
            if gradient_of is not None:
                call.output_grads = {gradient_of: torch.randn_like(results.outputs[gradient_of])}
                results = rerun(self._shell, state, call, dtype=torch.float32, prepare=nn.Module.eval)
        return results

    def roles(self) -> dict[Role, str]:
        """A tied weight has two."""
        weights, found = _random(self.weights), dict[Role, str]()
        for index, part in enumerate(_PARTS):
            for name, grad in self.run(weights, torch.randn_like(self.hidden), index).weight_grads.items():
                if grad.any():
                    found[part, grad.shape, sum(role[:2] == (part, grad.shape) for role in found)] = name[6:]
        return found

    def final_norm(self, roles: dict[Role, str]) -> Norm | None:
        width = self.hidden.shape[-1]
        gain = roles.get((_PARTS[1], torch.Size([width]), 0))
        weights = {name: w * (w.ndim > 1 or name == gain) for name, w in _random(self.weights).items()}

        def response(token: Tensor) -> Tensor:
            hidden = token.to(self.hidden).expand_as(self.hidden)
            return self.run(weights, hidden).outputs[1].flatten()[:1024].cpu().double()

        return read_norm(response, 1 - 2.0 * (torch.arange(width) % 2))


class _Shell(nn.Module):
    def __init__(self, model: nn.Module, calls: dict[str, SimpleNamespace]) -> None:
        super().__init__()
        tensors = {
            plain_name(name): weight for name, weight in model.named_parameters(remove_duplicate=False)
        }
        self.model, self._tap = standalone(model, tensors, lambda buffer: buffer), SimpleNamespace()
        modules = named_modules(self.model)
        for index, (name, call) in enumerate(calls.items()):
            parent, _, child = name.rpartition(".")
            setattr(modules[parent], child, _Stub(modules[name], call.output, None if index else self._tap))

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._tap.output = hidden
        output = floats(self.model(*args, **kwargs))[0]
        return self._tap.input, output


class _Stub(nn.Module):
    """Hands its input on, in the form of the layer's output. With a `tap`, it leaves it there and takes another."""

    def __init__(self, layer: nn.Module, output: Any, tap: SimpleNamespace | None) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _output=output, _tap=tap)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, first = floats((args, kwargs))[0], floats(self._output)[0]
        if self._tap:
            self._tap.input, x = x, self._tap.output
        return tree_map_only(Tensor, lambda tensor: x if tensor is first else tensor, self._output)


def _random(weights: Named) -> Named:
    return {
        name: 0.02 * torch.randn(w.shape, device=w.device) + 0.5 * (w.ndim == 1)
        for name, w in weights.items()
    }


def _compare_shells(te: _Model, mine: _Model, tolerance: float) -> tuple[list[str], dict[str, str]]:
    """The differences, and for each weight of the TE model's shell the name of yours."""
    ours, theirs = te.roles(), mine.roles()
    mapping = {name: theirs[role] for role, name in ours.items() if role in theirs}
    found = dict(
        zip(_PARTS, ([], list(_norm_differences(te.final_norm(ours), mine.final_norm(theirs)))), strict=True)
    )
    for roles, other, place in ((ours, theirs, "the TE model"), (theirs, ours, "yours")):
        for part in _PARTS:
            odd = [
                f"{name} {list(role[1])}"
                for role, name in roles.items()
                if role[0] == part and role not in other
            ]
            found[part] += [f"In the {part}, {', '.join(odd)} of {place} has no partner"] * bool(odd)
    are_tied = [len(set(roles.values())) < len(roles) for roles in (ours, theirs)]
    if are_tied[0] != are_tied[1]:
        here, there = ("tied to the embedding" if each else "a weight of its own" for each in are_tied)
        found[_PARTS[1]].append(f"The head is {here} in the TE model and {there} in yours")

    weights, hidden = _random(mine.weights), torch.randn_like(mine.hidden)
    expected = mine.run(weights, hidden).outputs
    seen = te.run(
        _random(te.weights) | {name: weights[each] for name, each in mapping.items()}, hidden
    ).outputs
    for part, a, b in zip(_PARTS, seen, expected, strict=True):
        a = a.transpose(0, 1) if a.ndim > 1 and a.shape != b.shape == a.transpose(0, 1).shape else a
        if found[part]:
            continue
        if a.shape != b.shape:
            found[part].append(
                f"The {part} of the TE model gives the shape {list(a.shape)}, and yours {list(b.shape)}"
            )
        elif (error := (a - b).norm() / b.norm()) > tolerance:
            factor = (a * b).sum() / a.square().sum()
            is_scaled = (factor * a - b).norm() < tolerance * b.norm()
            how = (
                f"is {factor:.4g} times as large in your model"
                if is_scaled
                else f"differs by {100 * error:.2g}%"
            )
            found[part].append(f"On the same weights, the output of the {part} {how}")
    return [text for texts in found.values() for text in texts], mapping


def _norm_differences(ours: Norm | None, theirs: Norm | None) -> Iterator[str]:
    here, there = (norm.kind if norm else "absent" for norm in (ours, theirs))
    if here != there:
        yield f"The final norm is {here} in the TE model and {there} in yours"
    if ours and theirs and ours.eps != theirs.eps:
        yield f"The final norm's epsilon is {ours.eps:g} in the TE model and {theirs.eps:g} in yours"
