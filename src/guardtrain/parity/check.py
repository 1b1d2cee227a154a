"""`check_parity`: compares a Transformer Engine layer with the block that it is to replace, with no training.

It first measures the settings of both, which names a wrong argument directly. Only if those match does it
compare their values, which catches whatever is not a known setting.
"""

from collections.abc import Callable, Mapping, Sequence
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
from guardtrain.parity.compare import AMPLIFIED_ROUNDING, Comparison, Verdict
from guardtrain.parity.measure import BudgetNote
from guardtrain.parity.modes import MatmulFormat
from guardtrain.parity.pair import Named, Pair, PairCache, Settings, WeightMap, as_weight_map, weights_of
from guardtrain.parity.rerun import REFUSALS, rerun
from guardtrain.parity.survey.contrast import Difference

_THRESHOLD, _MEMORY_BUDGET = 16.0, 4 * 10**9
_COPY = (
    "Their weights differ. To copy your block's, call te_layer.load_state_dict(result.weights, strict=False)"
)
_MASKS = (
    "TE reads attention_mask only if self_attn_mask_type is 'arbitrary' or has 'padding' in it, and True there "
    "hides a token"
)


@dataclass(frozen=True, repr=False)
class Parity:
    """What `check_parity` found. It prints as a report, and is true if the two agree.

    Example:
        result = guardtrain.check_parity(te_layer, my_block, example_input)
        if not result:
            print(*result.differences, sep="\\n")
            print("Build the layer with", result.fixes)

    Args:
        agrees: Whether the two compute the same function, up to rounding.
        differences: Each difference in words, with both values and what to do about it.
        fixes: The arguments to change, by name. Those about RoPE's table, such as `rotary_base`, belong to
            `RotaryPositionEmbedding`, and the others to `TransformerLayer`. A difference for which TE has no
            argument has no entry.
        weights: Your block's weights in the TE layer's names and layout, for
            `te_layer.load_state_dict(result.weights, strict=False)`. None unless every weight could be
            paired.
        notes: Remarks, such as how closely they agree and what the memory budget left out.
        was_compared: False if the weights could not be paired at all. `agrees` is then False too, and
            `differences` says why.
    """

    agrees: bool
    differences: tuple[str, ...]
    fixes: dict[str, Any]
    weights: dict[str, Tensor] | None
    notes: tuple[str, ...] = ()
    was_compared: bool = True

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
    """Check that a Transformer Engine (TE) layer computes the same as your block, and name the arguments that
    are wrong.

    A wrong argument of TE's `TransformerLayer` rarely raises an error. It trains another model. This finds by
    experiment which weight of each side is which, so their names and layouts need not match. It measures the
    settings of both, such as norms, activation, mask, RoPE and dropout, and then compares outputs and
    gradients on the same weights. Neither module is changed, and nor is the random state.

    To run TE on a CPU, call `guardtrain.te_reference.install()` before importing it.

    Example:
        import transformer_engine.pytorch as te

        my_block = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        x = torch.randn(2, 16, 64)
        result = guardtrain.check_parity(te.TransformerLayer(64, 128, 4, device="cpu"), my_block, x)
        print(result)  # each difference, with the argument that ends it

        te_layer = te.TransformerLayer(64, 128, 4, device="cpu", **result.fixes)
        assert guardtrain.check_parity(te_layer, my_block, x).agrees

    Args:
        te_layer: A `TransformerLayer`, or a module of yours around one. Both sides run on its device, in its
            dtype and in its train or eval mode. Dropout is compared only in train mode.
        my_block: Any module made of one attention and one MLP. A Hugging Face decoder layer gets its
            positions and its mask by itself.
        example_input: A batch of hidden states, or a tuple of the block's positional arguments that begins
            with one.
        te_kwargs: Keyword arguments for the layer's `forward`, such as `rotary_pos_emb`.
        block_kwargs: Keyword arguments for the block's `forward`.
        mapping: A dict from the layer's parameter names to the block's, or a function that rearranges a dict
            of tensors. It is needed only if the weights cannot be paired by experiment.
        matmul: "tf32" or "fp8", to allow for the rounding of such matrix products where they are not
            detected.

    Returns:
        A `Parity`, which prints as a report and is true if the two agree. It has `agrees`, the `differences`
        in words, the `fixes` as a dict of arguments, and your block's `weights` in the layer's layout.

    Raises:
        InputError: If a module does not run on the example, or the two are given in the wrong order.

    Limits:
        - A window or a loss of precision that begins beyond the example's length does not show. Use your
          training length.
        - TE and torch leave different values at padded positions. Compare without padding first.
        - A block with experts, cross-attention or low-rank projections needs a `mapping`, and no setting is
          named for it.
        - To keep comparing the two during training, use `DivergenceProbe`.
    """
    kwargs = {"te": dict(te_kwargs or {}), "block": dict(block_kwargs or {})}
    call = _example_call(te_layer, my_block, example_input, kwargs)
    settings, cache = Settings(_THRESHOLD, _MEMORY_BUDGET, as_weight_map(mapping), matmul=matmul), PairCache()
    pair = Pair(te_layer, my_block, call, settings, cache, places=("in the TE layer", "in your block"))
    pair.arrange = {"live": _arranger(te_layer, "te"), "reference": _arranger(my_block, "block")}
    with rng.forked(call.device), torch.inference_mode(False):
        # Settings first: a layer that reads its input in another order may not even accept the example.
        found = pair.mapping_obstacles() or pair.differences(has_diverged=False)
        was_compared = not (found and cache.refusal)
        if not was_compared:  # if the input is what is wrong, raise that, and report no difference
            _run(pair, "reference", weights_of(my_block), call, call.dtype)
            _run(pair, "live", call.weights, call, call.dtype)
        weights = _in_te_layout(pair, cache)
        result = _from_differences(found) if found else _compare_values(pair, call, settings, weights)
    if not result.agrees and not result.fixes and kwargs["te"].get("attention_mask") is not None:
        result = replace(result, notes=(*result.notes, _MASKS))
    return replace(result, weights=weights, was_compared=was_compared)


def _from_differences(differences: Sequence[Difference], notes: Sequence[str] = ()) -> Parity:
    fixes = {name: value for each in differences for name, value in each.fix.items()}
    return Parity(False, tuple(each.text for each in differences), fixes, None, tuple(notes))


def _compare_values(pair: Pair, call: Call, settings: Settings, block_weights: Named | None) -> Parity:
    """Compare outputs and gradients on the layer's weights, on the block's, and on random ones."""
    weight_sets = [call.weights, _large_weights(call)]
    if block_weights:
        cast = {name: weight.to(call.weights[name]) for name, weight in block_weights.items()}
        if not all(torch.equal(weight, call.weights[name]) for name, weight in cast.items()):
            weight_sets.insert(1, cast)
    needs_copy = len(weight_sets) == 3

    _run_reference(pair, call)  # raises a helpful error if the block does not take the example
    output = _run(pair, "live", call.weights, call).outputs[0]
    worst = 0.0
    for weights in weight_sets:
        with_backward = replace(call, weights=weights, output_grads={0: torch.randn_like(output)})
        verdict = _judge(pair, with_backward, settings)
        worst = max(worst, verdict.ratio, verdict.fp32_ratio or 0)
        if verdict.cause:
            break

    left_out = [note for note in verdict.notes if isinstance(note, BudgetNote)]
    if verdict.differences:
        return _from_differences(verdict.differences, left_out)
    if verdict.cause:
        sentences = [f"The {verdict.tensor or 'gradient'} differs by {worst:,.0f}x rounding noise"]
        sentences += [AMPLIFIED_ROUNDING] * (verdict.cause == "precision")
        sentences += [note for note in verdict.notes if note not in left_out]
        return _from_differences([Difference("values", ". ".join(sentences))], left_out)
    agreement = f"Outputs and gradients agree within {worst:.1f}x rounding noise"
    return Parity(True, (), {}, None, (agreement, *left_out, *[_COPY] * needs_copy))


def _judge(pair: Pair, call: Call, settings: Settings) -> Verdict:
    """Fill in the TE layer's results, as `capture.py` would have in training, and compare the block with them."""
    call.streams = streams = rng.capture(call.device)
    call.results = _run(pair, "live", call.weights, call)
    call.is_random = rng.has_moved(streams, call.device)
    verdict = Comparison(pair, call, settings).verdict(thorough=True)
    if verdict.direction == "forward" and not call.is_random:
        verdict.notes += _few_tokens_note(call.results.outputs[0], _run_reference(pair, call.forward_only()))
    return verdict


def _few_tokens_note(ours: Tensor, theirs: Tensor) -> list[str]:
    """Say so if at most half of the tokens differ, which points to padding."""
    if ours.shape != theirs.shape or ours.ndim != 3:
        return []
    errors = (ours - theirs).float().norm(dim=-1)
    is_off = errors > 1e-3 * errors.max()
    if not 0 < is_off.float().mean() <= 0.5:
        return []
    first = tuple(is_off.nonzero()[0].tolist())
    return [f"Only {int(is_off.sum())} of {is_off.numel()} tokens differ, from index {first} on"]


def _example_call(te_layer: object, my_block: object, example: object, kwargs: dict[str, Any]) -> Call:
    """Check the arguments, and make a `Call` of them. It holds the keyword arguments of both sides, by side."""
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
    """A function that picks one side's arguments from those of `_example_call`."""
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


def _run_reference(pair: Pair, call: Call) -> Tensor:
    return _run(pair, "reference", pair.reference_state(call.weights, None), call).outputs[0]


def _large_weights(call: Call) -> Named:
    """Random weights that make attention sharp. With freshly initialised ones, a cap on its logits would not show."""
    width = call.inputs[0][0].shape[-1]
    return {
        name: torch.randn_like(w) * width**-0.5 if w.ndim > 1 else w.detach() + 0.1 * torch.randn_like(w)
        for name, w in call.weights.items()
    }


def _in_te_layout(pair: Pair, cache: PairCache) -> dict[str, Tensor] | None:
    """The block's weights in the TE layer's names and layout, if every one has a counterpart."""
    weights = {name: weight.detach() for name, weight in weights_of(pair.reference).items()}
    if not cache.surveys or any(weight.is_meta for weight in weights.values()):
        return None
    ours, theirs = (each.layout for each in cache.surveys)
    return theirs.translate(weights, ours) if ours.fits(theirs) else None
