"""Compares two whole models: layer by layer, and then what lies around the layers.

Each pair of layers gets the arguments that its own model gives it. `shells.py` compares the rest.
"""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.errors import InputError
from guardtrain.numerics.blocks import named_modules, plain_name, weights_of
from guardtrain.numerics.norms import floats
from guardtrain.parity.calling import Arguments, with_own_cache
from guardtrain.parity.capture import Call
from guardtrain.parity.layers import COPY, Layers, must_run
from guardtrain.parity.pair import Settings
from guardtrain.parity.rerun import rerun
from guardtrain.parity.result import Parity
from guardtrain.parity.shells import Shell, compare_shells, is_transposed
from guardtrain.records.story import counted

_MATRICES = 4
"""A layer has at least so many: two in attention, and two in the MLP."""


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
    results: dict[str, Parity] = {}
    for (name, ours), (my_name, theirs) in zip(te.calls.items(), mine.calls.items(), strict=False):
        x, block = theirs.x, mine.layers[my_name]
        if is_transposed(x, ours.x):
            x, block = x.transpose(0, 1).contiguous(), _Transposed(block)
        arguments = {"live": ours.others, "reference": theirs.others}
        results[name] = Layers(te.layers[name], block, x.to(first.dtype), arguments, settings).compare()

    having: dict[str, list[str]] = defaultdict(list)
    for name, result in results.items():
        for text in result.differences:
            having[text].append(name)
    around, mapping = compare_shells(te.shell, mine.shell, 5e-3 if first.is_cuda or settings.matmul else 1e-4)
    matters = bool(around) or any(each.matters for each in results.values())
    found = [f"{_which(names, list(results))}: {text}" for text, names in having.items()] + around

    weights = {name: mine.shell.weights[my_name].detach() for name, my_name in mapping.items()}
    weights |= {f"{layer}.{n}": w for layer, each in results.items() for n, w in (each.weights or {}).items()}
    everything = dict(te_model.named_parameters(remove_duplicate=False))
    by_identity = {
        id(w): weights[plain_name(name)] for name, w in everything.items() if plain_name(name) in weights
    }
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
        f"The embedding, {counted(len(results), 'layer', 'layers')}, the final norm and the head agree",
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
    """One side: what each of its layers was first called with, and its shell."""

    def __init__(self, model: nn.Module, arguments: Arguments, like: Tensor, name: str, option: str) -> None:
        self.layers, self.calls = layers_of(model), dict[str, SimpleNamespace]()
        call, blame = Call(arguments, {}, like.device, None), partial(must_run, name, option)

        def before(layer: str, _: nn.Module, args: Any, kwargs: Any) -> None:
            args, kwargs = with_own_cache(args, kwargs)
            x = floats(args[0] if args else kwargs.pop(next(iter(kwargs))))[0]
            self.calls.setdefault(layer, SimpleNamespace(x=x.clone(), others=(args[1:], kwargs)))

        def prepare(copy: nn.Module) -> None:
            modules = named_modules(copy.eval())
            for layer in self.layers:
                modules[layer].register_forward_pre_hook(partial(before, layer), with_kwargs=True)
                modules[layer].register_forward_hook(
                    lambda _, args, y, n=layer: setattr(self.calls[n], "output", y)
                )

        with blame():
            rerun(model, weights_of(model), call, dtype=like.dtype, prepare=prepare)
        if not self.calls:
            raise InputError(
                f"{name} calls no module that holds a whole transformer layer. Put the attention and the MLP of one "
                "layer in a module, and check that."
            )
        self.shell = Shell(model, {layer: each.output for layer, each in self.calls.items()}, call, blame)
