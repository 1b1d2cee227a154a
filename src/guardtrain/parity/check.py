"""Compares a TE layer with the block that it is to replace, with no training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.errors import InputError
from guardtrain.numerics import rng
from guardtrain.numerics.blocks import unwrapped
from guardtrain.numerics.norms import all_sound
from guardtrain.parity.calling import Arguments, Caller, is_te_layer
from guardtrain.parity.capture import Call, Results
from guardtrain.parity.compare import Comparison, Verdict
from guardtrain.parity.modes import MatmulFormat
from guardtrain.parity.pair import Known, Named, Pair, Settings, WeightMap, as_weight_map, weights_of
from guardtrain.parity.rerun import REFUSALS, rerun
from guardtrain.parity.trial import CutNote

_THRESHOLD, _MEMORY_BUDGET = 16.0, 4 * 10**9
_COPY = (
    "They hold other weights. Copy your block's with te_layer.load_state_dict(result.weights, strict=False)"
)
_MASKS = (
    "TE reads attention_mask only if self_attn_mask_type is 'arbitrary' or has 'padding' in it, and True there "
    "hides a token"
)


@dataclass(frozen=True, repr=False)
class Parity:
    """What `check_parity` found. It prints as a report, and is true if the two agree."""

    agrees: bool
    differences: tuple[str, ...]
    """Each difference in words, with both values and what to do about it."""
    fixes: dict[str, Any]
    """The arguments to change, in `TransformerLayer` or in its `RotaryPositionEmbedding`."""
    weights: dict[str, Tensor] | None
    """The block's weights as the TE layer keeps them, if a mapping was found by experiment."""
    notes: tuple[str, ...] = ()
    was_compared: bool = True
    """False if neither a mapping nor an experiment could give one side the other's weights."""

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        verdict = "compute the same function." if self.agrees else "differ:"
        verdict = verdict if self.was_compared else "could not be compared:"
        listed = [f"{number}. {text}." for number, text in enumerate(self.differences, 1)]
        return "\n".join(
            [f"The TE layer and your block {verdict}", *listed, *(f"{note}." for note in self.notes)]
        )


def check_parity(
    te_layer: nn.Module,
    my_block: nn.Module,
    example_input: Tensor | tuple[Any, ...],
    *,
    te_kwargs: Mapping[str, Any] | None = None,
    block_kwargs: Mapping[str, Any] | None = None,
    mapping: Mapping[str, str] | WeightMap | None = None,
    matmul: MatmulFormat | None = None,
) -> Parity:
    """Whether two transformer blocks compute the same function, and if not, which settings differ.

    Both run on the same weights and in the TE layer's mode, and neither is changed. `example_input` is a batch
    of hidden states, or a tuple of the block's positional arguments that begins with one. `te_kwargs` and
    `block_kwargs` go to each side's `forward`. `mapping` and `matmul` are as in `DivergenceProbe`.
    """
    call = _example_call(
        te_layer, my_block, example_input, {"te": dict(te_kwargs or {}), "block": dict(block_kwargs or {})}
    )
    settings, known = Settings(_THRESHOLD, _MEMORY_BUDGET, as_weight_map(mapping), matmul=matmul), Known()
    pair = Pair(te_layer, my_block, call, settings, known, places=("in the TE layer", "in your block"))
    pair.arrange = {"live": _arranger(te_layer, "te"), "reference": _arranger(my_block, "block")}
    with rng.forked(call.device), torch.inference_mode(False):
        # Settings first: a layer that reads its input in another order may not even accept the example.
        found = pair.obstacles() or pair.differences(has_diverged=False)
        was_compared = not (found and known.refusal)
        for side, module in () if was_compared else (("reference", my_block), ("live", te_layer)):
            _run(pair, side, weights_of(module), call, call.dtype)  # a wrong input is no difference
        weights = _in_te_layout(pair, known)
        is_other = weights and not all(
            torch.equal(w.to(call.weights[n]), call.weights[n]) for n, w in weights.items()
        )
        verdict, size = Verdict(0.0, differences=found), 0.0
        for each in () if found else (call.weights, *[weights] * bool(is_other), _livened(call)):
            assert each is not None
            verdict = _by_values(
                pair, replace(call, weights={n: w.to(call.weights[n]) for n, w in each.items()}), settings
            )
            size = max(size, verdict.ratio, verdict.fp32_ratio or 0)
            if verdict.cause:
                break
    notes: list[str] = [note for note in verdict.notes if isinstance(note, CutNote)]
    differences = [each.text for each in verdict.differences]
    if verdict.cause and not differences:
        sentences = [f"The {verdict.tensor or 'gradient'} differs by {size:,.0f}x rounding noise"]
        sentences += ["They agree in fp32, so this is amplified rounding"] * (verdict.cause == "precision")
        differences = [". ".join([*sentences, *(note for note in verdict.notes if note not in notes)])]
    fixes = {name: value for each in verdict.differences for name, value in each.fix.items()}
    if not differences:
        notes = [
            f"Outputs and gradients agree within {size:.1f}x rounding noise",
            *notes,
            *[_COPY] * bool(is_other),
        ]
    elif not fixes and (te_kwargs or {}).get("attention_mask") is not None:
        notes.append(_MASKS)
    return Parity(not differences, tuple(differences), fixes, weights, tuple(notes), was_compared)


def _example_call(te_layer: object, my_block: object, example: object, kwargs: dict[str, Any]) -> Call:
    x, *others = example if isinstance(example, tuple | list) and example else [example]
    if not isinstance(te_layer, nn.Module) or not isinstance(my_block, nn.Module):
        kinds = f"{type(te_layer).__name__} and {type(my_block).__name__}"
        raise InputError(
            f"check_parity takes two modules and then an input, but got {kinds}. Build each module first."
        )
    if is_te_layer(my_block) and not is_te_layer(te_layer):
        raise InputError("check_parity takes the TE layer first and your block second. Swap the two.")
    if any(isinstance(each, torch.jit.ScriptModule) for each in (te_layer, my_block)):
        raise InputError(
            "check_parity cannot rerun a scripted or traced module. Give it the one that was scripted."
        )
    if (
        not isinstance(x, Tensor)
        or not x.is_floating_point()
        or x.ndim < 2
        or not x.numel()
        or not all_sound(x)
    ):
        got = (
            f"a tensor of {x.dtype} with shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        )
        raise InputError(
            "check_parity needs finite hidden states as example_input, such as torch.randn(2, 128, hidden_size), "
            f"but got {got}."
        )
    weights = weights_of(te_layer)
    first = next(iter(weights.values()), x)
    if first.is_meta:
        raise InputError(
            "check_parity runs both sides on the TE layer's weights, and it has none. Build it on a device."
        )
    x = x.detach().to(first.device, first.dtype)
    return Call(((x, *others), kwargs), weights, first.device, None, results=Results([], {0: x}))


def _arranger(module: nn.Module, side: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Arguments]:
    call = partial(Caller(), module)
    # A block's other positional arguments mean nothing to TE's own `forward`.
    count = 1 if type(unwrapped(module)).forward.__module__.startswith("transformer_engine") else None

    def arrange(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        args, added = call(args[:count], kwargs[side])
        return args, added | kwargs[side]

    return arrange


def _run(pair: Pair, side: str, state: Named, call: Call, dtype: torch.dtype | None = None) -> Results:
    module, name, option = {
        "live": (pair.live, "The TE layer", "te_kwargs"),
        "reference": (pair.reference, "Your block", "block_kwargs"),
    }[side]
    try:
        return rerun(module, state, call, dtype=dtype, arrange=pair.arrange[side])
    except REFUSALS as error:
        raise InputError(
            f"{name} does not run on example_input: {error!r}. Check the input's shape, and give any other "
            f"arguments as {option}."
        ) from error


def _livened(call: Call) -> Named:
    """Fresh weights are so small that attention is flat, and a cap on its logits would not show."""
    width = call.inputs[0][0].shape[-1]
    return {
        name: torch.randn_like(w) * width**-0.5 if w.ndim > 1 else w.detach() + 0.1 * torch.randn_like(w)
        for name, w in call.weights.items()
    }


def _by_values(pair: Pair, call: Call, settings: Settings) -> Verdict:
    theirs = _run(pair, "reference", pair.reference_state(call.weights, None), call).outputs[0]
    ours = _run(pair, "live", call.weights, call).outputs[0]
    call = replace(call, output_grads={0: torch.randn_like(ours)})
    call.streams = streams = rng.capture(call.device)
    call.results = _run(pair, "live", call.weights, call)
    call.is_random = rng.has_moved(streams, call.device)
    verdict = Comparison(pair, call, settings).verdict(thorough=True)
    if (
        verdict.direction == "forward"
        and ours.shape == theirs.shape
        and ours.ndim == 3
        and not call.is_random
    ):
        errors = (ours - theirs).float().norm(dim=-1)
        is_off = errors > 1e-3 * errors.max()
        if is_off.float().mean() <= 0.5:  # as padding does
            first = tuple(is_off.nonzero()[0].tolist())
            verdict.notes.append(
                f"Only {int(is_off.sum())} of {is_off.numel()} tokens differ, from index {first} on"
            )
    return verdict


def _in_te_layout(pair: Pair, known: Known) -> dict[str, Tensor] | None:
    weights = {name: weight.detach() for name, weight in weights_of(pair.reference).items()}
    if not known.surveys or any(weight.is_meta for weight in weights.values()):
        return None
    ours, theirs = (each.layout for each in known.surveys)
    return theirs.translate(weights, ours) if ours.fits(theirs) else None
