"""How two surveyed blocks differ, setting by setting, and which argument of TE's layer would end each difference."""

from collections.abc import Callable
from typing import Any

import torch

from guardtrain.parity.survey.biases import MAX_RESIDUAL
from guardtrain.parity.survey.config import STREAM_SITES, Mask
from guardtrain.parity.survey.contrast import NO_ARGUMENT, Contrast, Difference, Side
from guardtrain.parity.survey.layout import BRANCH_WORDS
from guardtrain.parity.survey.rope_differences import compare_ropes

TE_ACTIVATIONS = {
    "SiLU": ("silu", "swiglu"),
    "tanh GELU": ("gelu", "geglu"),
    "quick GELU": ("qgelu", "qgeglu"),
    "ReLU": ("relu", "reglu"),
    "squared ReLU": ("srelu", "sreglu"),
    "sigmoid": (None, "glu"),
}


def differences(first: Side, second: Side) -> list[Difference]:
    contrast = Contrast(first, second)
    inside = (
        [_qk_norm, compare_ropes, _logits]
        if first.config.sees_first_token and second.config.sees_first_token
        else []
    )
    for compare in (_shapes, _placement, _norms, _activation, _biases, _mask, *inside, _dropouts):
        compare(contrast)
    _unpaired_weights(contrast)
    _unexplained(contrast)
    return contrast.found


def _shapes(contrast: Contrast) -> None:
    goal = contrast.goal
    order = {True: "[length, batch, width]", False: "[batch, length, width]"}
    fix: dict[str, Any] = {"attn_input_format": "sbhd" if goal.config.time_first else "bshd"}
    contrast.compare("attn_input_format", "The input is read as", lambda s: order[s.config.time_first], fix)

    def heads(slot: str) -> Callable[[Side], int]:
        return lambda side: side.size(slot) // side.config.wiring.head_size

    width = goal.survey.layout.width
    other_heads = contrast.argument("num_attention_heads", "The number of heads is", heads("query"))
    if not other_heads or any(side.size("key") != side.size("query") for side in contrast.sides):
        contrast.argument("num_gqa_groups", "The number of key and value heads is", heads("key"))
    if not other_heads or any(side.size("query") != width for side in contrast.sides):
        contrast.argument("kv_channels", "The size of a head is", lambda side: side.config.wiring.head_size)
    contrast.argument(
        "ffn_hidden_size", "The MLP's number of hidden units is", lambda side: side.size("down")
    )


def _placement(contrast: Contrast) -> None:
    goal = contrast.goal.config

    def places(side: Side) -> str:
        norms, wiring = side.config.norms, side.config.wiring
        has = {
            "before attention": "attention" in norms,
            "after attention": "attention" in wiring.normed_after,
            "before the MLP": "mlp" in norms or wiring.shares_norm,
            "after the MLP": "mlp" in wiring.normed_after,
            "at the block's end": "output" in norms,
        }
        return ", ".join(place for place in has if has[place]) or "nowhere"

    by_flag = {"before attention, before the MLP": False, "before the MLP, at the block's end": True}
    flag, moves = by_flag.get(places(contrast.goal)), "moves the first norm to the end, and adds none"
    if flag is not None:
        advice = f"Set output_layernorm={flag}. When true, it {moves}"
    else:
        advice = f"TE's output_layernorm {moves}, so put that norm after the layer" * ("output" in goal.norms)
    fix = None if flag is None else {"output_layernorm": flag}
    contrast.compare("output_layernorm", "Norms come", places, fix, advice, ("attention_", "output_", "mlp_"))
    starts = {True: "a norm's output", False: "a norm's input"}
    contrast.compare(
        "apply_residual_connection_post_layernorm",
        "The residual connection starts from",
        lambda side: starts[bool(side.config.wiring.on_stream - {"output"})],
        {"apply_residual_connection_post_layernorm": bool(goal.wiring.on_stream - {"output"})},
    )
    contrast.compare(
        "parallel_attention_mlp",
        "Attention and the MLP run",
        lambda side: "side by side" if side.config.wiring.is_parallel else "one after the other",
        {"parallel_attention_mlp": goal.wiring.is_parallel},
    )
    shares = {True: "attention's norm", False: "a norm of its own"}
    contrast.compare(
        "norms", "The MLP reads", lambda side: shares[side.config.wiring.shares_norm], slots=("mlp_",)
    )


def _norms(contrast: Contrast) -> None:
    def across(value: Callable[[Side, str], Any]) -> Callable[[Side], Any]:
        """One value if all of a side's norms have it, and else that of each in words."""

        def of(side: Side) -> Any:
            values = [value(side, site) for site in STREAM_SITES if site in side.config.norms]
            return values[0] if len(set(values)) == 1 else _Several(", then ".join(map(str, values)))

        return of

    def argument(name: str, subject: str, value: Callable[[Side], Any], **more: Any) -> None:
        fix = None if isinstance(value(contrast.goal), _Several) else {name: value(contrast.goal)}
        contrast.compare(name, subject, value, fix, **more)

    if not all(side.config.norms.keys() & {*STREAM_SITES} for side in contrast.sides):
        return
    shifts = tuple(f"{site}_shift" for site in STREAM_SITES)
    argument(
        "normalization",
        "The norms are",
        across(lambda side, site: side.config.norms[site].kind),
        slots=shifts,
    )
    argument(
        "layernorm_epsilon", "The norms' epsilon is", across(lambda side, site: side.config.norms[site].eps)
    )
    zero_centred = across(lambda side, site: side.survey.layout.is_zero_centred(f"{site}_gain"))
    contrast.compare(
        "zero_centered_gamma",
        "A norm multiplies by",
        lambda side: {True: "1 + its weight", False: "its weight"}.get(zero_centred(side), "either"),
        {"zero_centered_gamma": zero_centred(contrast.goal) is True},
    )


def _activation(contrast: Contrast) -> None:
    def described(side: Side) -> str:
        return f"{'gated ' * bool(side.size('gate'))}{side.config.activation or 'unknown function'}"

    goal, is_gated = contrast.goal.config.activation or "", bool(contrast.goal.size("gate"))
    name, advice = TE_ACTIVATIONS.get(goal, (None, None))[is_gated], ""
    if goal == "exact GELU":
        nearest = TE_ACTIVATIONS["tanh GELU"][is_gated]
        advice = (
            f"TE has no exact GELU. Its activation={nearest!r} is within 0.0005 of it, and equals "
            "torch's gelu with approximate='tanh'"
        )
    fix = {"activation": name} if name else None
    contrast.compare("activation", "The activation is", described, fix, advice, slots=("gate",))


def _biases(contrast: Contrast) -> None:
    def biased(side: Side) -> str:
        slots = [slot for slot in ("query", "key", "value", "out", "up", "down") if side.size(f"{slot}_bias")]
        return {0: "no projection", 6: "every projection"}.get(len(slots)) or ", ".join(slots)

    goal = biased(contrast.goal)
    is_partial = goal not in ("no projection", "every projection")
    advice = "TE's bias=True gives all six a bias, so hold the others at zero" if is_partial else ""
    fix = None if is_partial else {"bias": goal == "every projection"}
    contrast.compare("bias", "There is a bias on", biased, fix, advice, slots=("_bias",))


def _mask(contrast: Contrast) -> None:
    te, goal = contrast.te.config.mask, contrast.goal.config.mask
    if (
        te.reach is None
        and goal.reach is None
        and te.rows.shape == goal.rows.shape
        and torch.equal(te.rows, goal.rows)
    ):
        return
    fix: dict[str, Any] = {}
    if goal.reach and te.reach:
        # One that reads the example the other way round was tried on a shorter sequence.
        length = min(te.rows.shape[1], goal.rows.shape[1])
        if torch.equal(Mask.band(te.reach, length), Mask.band(goal.reach, length)):
            return
        if (goal.reach[1] == 0) != (te.reach[1] == 0):
            fix["self_attn_mask_type"] = "causal" if goal.reach[1] == 0 else "no_mask"
        if max(*goal.reach, *te.reach) > 0:
            fix["window_size"] = goal.reach
    polarity = "In TE's masks True hides a token, and in torch's attention True keeps it, so invert the mask"
    advice = "" if fix else "Give TE the same attention_mask, with self_attn_mask_type='arbitrary'"
    is_said = contrast.compare(
        next(iter(fix), "mask"), "The mask lets a token see", _mask_in_words, fix, advice
    )
    if is_said and (te.is_inverted or goal.is_inverted):
        contrast.found[-1] = Difference("mask", f"{contrast.found[-1].text.partition('. ')[0]}. {polarity}")


def _logits(contrast: Contrast) -> None:
    te, goal = contrast.te.config, contrast.goal.config
    if abs((factor := goal.logit_scale / te.logit_scale) - 1) > 0.03:
        contrast.compare(
            "attention_scale",
            "The scale of attention's logits is",
            lambda side: f"{side.config.logit_scale * side.config.wiring.head_size**-0.5:.3g}",
            advice=f"{NO_ARGUMENT}, but multiplying its queries by {factor:.3g} has the same effect",
        )
    if "qk" not in te.norms.keys() | goal.norms.keys():
        fix = {"softcap": goal.logit_cap or 0.0}
        contrast.compare(
            "softcap", "The soft cap on attention's logits is", lambda s: s.config.logit_cap or "off", fix
        )


def _qk_norm(contrast: Contrast) -> None:
    def kind(side: Side) -> str:
        norm, span = side.config.norms.get("qk"), side.size("key_gain")
        if norm is None:
            return "absent"
        if span > side.config.wiring.head_size or side.size("query_gain") > side.config.wiring.head_size:
            return f"{norm.kind} across all heads"
        if norm.summed > 1:
            return "a scaling to unit length"
        return norm.kind if span else f"{norm.kind} without weights"

    te, goal = (side.config for side in (contrast.te, contrast.goal))
    types = {
        "absent": None,
        "RMSNorm": "RMSNorm",
        "LayerNorm": "LayerNorm",
        "a scaling to unit length": "L2Normalization",
    }
    fix: dict[str, Any] = {"qk_norm_type": types[kind(contrast.goal)]} if kind(contrast.goal) in types else {}
    if fix and "qk" in goal.norms and "qk" not in te.norms:
        fix["qk_norm_eps"] = goal.norms["qk"].eps
    if fix and goal.qk_norm_before_rope is not None and te.qk_norm_before_rope is None:
        fix["qk_norm_before_rope"] = goal.qk_norm_before_rope
    slots = ("query_gain", "key_gain", "query_shift", "key_shift")
    advice = "Set qk_norm_type='RMSNorm' and hold its weights at 1" * (
        kind(contrast.goal) == "RMSNorm without weights"
    )
    contrast.compare("qk_norm_type", "The norm of queries and keys is", kind, fix, advice, slots)
    if "qk" in te.norms and "qk" in goal.norms:
        contrast.argument("qk_norm_eps", "The QK norm's epsilon is", lambda side: side.config.norms["qk"].eps)
    if None not in (te.qk_norm_before_rope, goal.qk_norm_before_rope):
        contrast.compare(
            "qk_norm_before_rope",
            "The QK norm comes",
            lambda side: "before RoPE" if side.config.qk_norm_before_rope else "after RoPE",
            {"qk_norm_before_rope": goal.qk_norm_before_rope},
        )


def _dropouts(contrast: Contrast) -> None:
    def rate(rates: tuple[float, ...]) -> str:
        return " and ".join(f"{each:g}" for each in dict.fromkeys(rates)) or "0"

    def on_branches(side: Side) -> str:
        rates = side.config.dropouts.hidden
        return rate(rates) + " on one branch only" * (len(rates) == 1 and not side.config.wiring.is_parallel)

    goal = contrast.goal.config.dropouts
    fix = {"attention_dropout": max(goal.attention, default=0.0)}
    contrast.compare(
        "attention_dropout",
        "Dropout is applied to the attention weights at",
        lambda s: rate(s.config.dropouts.attention),
        fix,
    )
    is_plain = on_branches(contrast.goal) == rate(goal.hidden[:1])
    hidden = {"hidden_dropout": max(goal.hidden, default=0.0)} if is_plain else None
    contrast.compare("hidden_dropout", "Dropout is applied to the branches' outputs at", on_branches, hidden)
    contrast.compare(
        "inner_dropout",
        "Dropout is applied inside a branch at",
        lambda side: rate(side.config.dropouts.inner),
    )
    contrast.compare(
        "drop_path_rate",
        "Randomness other than dropout, such as stochastic depth, is",
        lambda side: "on" if side.config.dropouts.has_other_randomness else "off",
        None if goal.has_other_randomness else {"drop_path_rate": 0.0},
        "Set drop_path_rate to the same rate" * goal.has_other_randomness,
    )


def _unpaired_weights(contrast: Contrast) -> None:
    """Name the weights that only one side has, unless a setting has already explained them."""
    layouts = [side.survey.layout for side in contrast.sides]
    odd = contrast.odd_slots() - contrast.explained
    for side, own, other in zip(contrast.sides, layouts, reversed(layouts), strict=True):
        strays = [name for name in own.others if own.shapes[name] != other.shapes.get(name)]
        if names := [*own.names(*sorted(odd)), *strays]:
            text = f"{', '.join(names)} {side.place} {'have' if names[1:] else 'has'} no partner"
            contrast.found.append(Difference("weights", text + f". {NO_ARGUMENT}" * contrast.te.is_te_layer))


def _unexplained(contrast: Contrast) -> None:
    """Report a branch that does something which its config does not cover, unless both blocks do the same.

    If both do and their configs differ, their residuals would differ anyway, so nothing is said.
    """
    if any(side.survey.layout.others for side in contrast.sides):
        return
    for branch, words in BRANCH_WORDS.items():
        if not all(side.config.describes(branch) for side in contrast.sides):
            continue
        first, second = (side.survey.residuals[branch] for side in contrast.sides)
        odd = [side for side in contrast.sides if side.survey.residuals[branch].norm() > MAX_RESIDUAL]
        is_alike = first.shape == second.shape and (first - second).norm() < MAX_RESIDUAL
        if odd and not is_alike and (len(odd) == 1 or not contrast.found):
            places = " and ".join(side.place for side in odd)
            text = (
                f"No setting that was measured explains a difference that lies in {words}, which does something "
                f"non-standard {places}"
            )
            contrast.found.append(Difference(branch, text))


class _Several(str):
    """The values of a setting that is not the same throughout a block."""


def _mask_in_words(side: Side) -> str:
    mask: Mask = side.config.mask
    if mask.reach is None:
        count = int(mask.rows[1].sum())
        return (
            "only the future" if mask.is_inverted else f"an irregular {count} of {mask.rows.shape[1]} tokens"
        )
    back, ahead = mask.reach
    if back < 0 and ahead <= 0:
        return "only the past (causal)" if ahead == 0 else "the whole sequence (future included)"
    past = "all earlier tokens" if back < 0 else f"{back} earlier tokens"
    future = {0: "none of the future (causal)", -1: "all of the future"}.get(ahead, f"{ahead} of the future")
    return f"{past} with {future}"
