"""Puts into words how two surveyed blocks differ, and which argument of TE's layer would end each difference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from guardtrain.parity.survey.form import STREAM_SITES, Form, Mask, Rope
from guardtrain.parity.survey.run import Survey

_MISFIT = 0.02
"""TF32 and 16-bit RoPE tables stay under this share of a branch's effect."""
_TE_ACTIVATIONS = {
    "SiLU": ("silu", "swiglu"),
    "tanh GELU": ("gelu", "geglu"),
    "quick GELU": ("qgelu", "qgeglu"),
    "ReLU": ("relu", "reglu"),
    "squared ReLU": ("srelu", "sreglu"),
    "sigmoid": (None, "glu"),
}
_TABLE = "RotaryPositionEmbedding"
_NO_ARGUMENT = "TE's layer has no argument for that"


@dataclass(frozen=True)
class Difference:
    setting: str
    text: str
    fix: dict[str, Any] = field(default_factory=dict)
    """Arguments of `TransformerLayer` or of its `RotaryPositionEmbedding`."""


@dataclass(frozen=True)
class Side:
    survey: Survey
    place: str
    """How a sentence says where something is, as in "in the reference"."""
    is_te_layer: bool

    @property
    def form(self) -> Form:
        return self.survey.form

    def size(self, slot: str) -> int:
        return self.survey.layout.size(slot)


def differences(first: Side, second: Side) -> list[Difference]:
    return _Contrast(first, second).all()


class _Contrast:
    def __init__(self, first: Side, second: Side) -> None:
        self._sides = first, second
        self._te, self._goal = (
            (second, first) if second.is_te_layer and not first.is_te_layer else self._sides
        )
        self._found: list[Difference] = []
        self._explained: set[str] = set()
        """The slots that only one side has, for a reason that has been given."""

    def all(self) -> list[Difference]:
        self._shapes()
        self._placement()
        self._norms()
        self._activation()
        self._biases()
        self._mask()
        if all(side.form.sees_first_token for side in self._sides):
            self._qk_norm()
            self._rope()
        self._dropouts()
        self._partnerless()
        self._unexplained()
        return self._found

    def _compare(
        self,
        setting: str,
        subject: str,
        value: Callable[[Side], object],
        fix: dict[str, Any] | None = None,
        advice: str = "",
        slots: tuple[str, ...] = (),
    ) -> bool:
        """Note it if `value` differs. `slots` are the beginnings of the names of those that it adds or removes."""
        first, second = map(value, self._sides)
        if first == second:
            return False
        sentences = [f"{subject} {first} {self._sides[0].place} and {second} {self._sides[1].place}"]
        if slots and (odd := self._odd_slots(slots)):
            self._explained |= odd
            if names := self._without_partner(odd):
                sentences.append(f"So {', '.join(names)} {'have' if names[1:] else 'has'} no partner")
        fix = fix if self._te.is_te_layer else None
        if self._te.is_te_layer:
            sentences.append(advice or (f"Set {_spell(fix)}" if fix else _NO_ARGUMENT))
        self._found.append(Difference(setting, ". ".join(sentences), fix or {}))
        return True

    def _odd_slots(self, parts: tuple[str, ...] = ("",)) -> set[str]:
        first, second = (side.survey.layout.slots.keys() for side in self._sides)
        return {slot for slot in first ^ second if any(part in slot for part in parts)}

    def _without_partner(self, slots: set[str]) -> list[str]:
        """The parameters that hold nothing but `slots`."""
        layouts = [side.survey.layout for side in self._sides]
        return [
            n
            for each in layouts
            for n in each.names(*sorted(slots))
            if n not in each.names(*each.slots.keys() - slots)
        ]

    def _argument(self, name: str, subject: str, value: Callable[[Side], object], **more: Any) -> bool:
        """A setting that is measured as the very value of TE's argument."""
        return self._compare(name, subject, value, {name: value(self._goal)}, **more)

    def _shapes(self) -> None:
        goal = self._goal
        order = {True: "[length, batch, width]", False: "[batch, length, width]"}
        fix: dict[str, Any] = {"attn_input_format": "sbhd" if goal.form.time_first else "bshd"}
        self._compare("attn_input_format", "The input is read as", lambda s: order[s.form.time_first], fix)

        def heads(slot: str) -> Callable[[Side], int]:
            return lambda side: side.size(slot) // side.form.wiring.head_size

        width = max(
            goal.survey.layout.shapes[goal.survey.layout.names("out")[0]].numel() // goal.size("out"), 1
        )
        other_heads = self._argument("num_attention_heads", "The number of heads is", heads("query"))
        if not other_heads or any(side.size("key") != side.size("query") for side in self._sides):
            self._argument("num_gqa_groups", "The number of key and value heads is", heads("key"))
        if not other_heads or any(side.size("query") != width for side in self._sides):
            self._argument("kv_channels", "The size of a head is", lambda side: side.form.wiring.head_size)
        self._argument(
            "ffn_hidden_size", "The MLP's number of hidden units is", lambda side: side.size("down")
        )

    def _placement(self) -> None:
        goal = self._goal.form
        has_both = goal.norms.keys() >= {"attention", "output"}
        self._compare(
            "output_layernorm",
            "A norm at the block's end is",
            lambda side: "present" if "output" in side.form.norms else "absent",
            None if has_both else {"output_layernorm": "output" in goal.norms},
            slots=("attention_", "output_"),
        )
        starts = {True: "a norm's output", False: "a norm's input"}
        self._compare(
            "apply_residual_connection_post_layernorm",
            "The residual connection starts from",
            lambda side: starts[bool(side.form.wiring.on_stream - {"output"})],
            {"apply_residual_connection_post_layernorm": bool(goal.wiring.on_stream - {"output"})},
        )
        self._compare(
            "parallel_attention_mlp",
            "Attention and the MLP run",
            lambda side: "side by side" if side.form.wiring.is_parallel else "one after the other",
            {"parallel_attention_mlp": goal.wiring.is_parallel},
        )
        shares = {True: "attention's norm", False: "a norm of its own"}
        self._compare(
            "norms", "The MLP reads", lambda side: shares[side.form.wiring.shares_norm], slots=("mlp_",)
        )

    def _norms(self) -> None:
        def across(value: Callable[[Side, str], Any]) -> Callable[[Side], Any]:
            """One value if all of a side's norms have it, and else that of each in words."""

            def of(side: Side) -> Any:
                values = [value(side, site) for site in STREAM_SITES if site in side.form.norms]
                return values[0] if len(set(values)) == 1 else _Several(", then ".join(map(str, values)))

            return of

        def argument(name: str, subject: str, value: Callable[[Side], Any], **more: Any) -> None:
            fix = None if isinstance(value(self._goal), _Several) else {name: value(self._goal)}
            self._compare(name, subject, value, fix, **more)

        if not all(side.form.norms.keys() - {"qk"} for side in self._sides):
            return
        shifts = tuple(f"{site}_shift" for site in STREAM_SITES)
        argument(
            "normalization",
            "The norms are",
            across(lambda side, site: side.form.norms[site].kind),
            slots=shifts,
        )
        argument(
            "layernorm_epsilon", "The norms' epsilon is", across(lambda side, site: side.form.norms[site].eps)
        )
        zero_centred = across(lambda side, site: side.survey.layout.is_zero_centred(f"{site}_gain"))
        self._compare(
            "zero_centered_gamma",
            "A norm multiplies by",
            lambda side: {True: "1 + its weight", False: "its weight"}.get(zero_centred(side), "either"),
            {"zero_centered_gamma": zero_centred(self._goal) is True},
        )

    def _activation(self) -> None:
        def described(side: Side) -> str:
            return f"{'gated ' * bool(side.size('gate'))}{side.form.activation or 'unknown function'}"

        goal, is_gated = self._goal.form.activation or "", bool(self._goal.size("gate"))
        name, advice = _TE_ACTIVATIONS.get(goal, (None, None))[is_gated], ""
        if goal == "exact GELU":
            nearest = _TE_ACTIVATIONS["tanh GELU"][is_gated]
            advice = (
                f"TE has no exact GELU. Its activation={nearest!r} is within 0.0005 of it, and equals "
                "torch's gelu with approximate='tanh'"
            )
        fix = {"activation": name} if name else None
        self._compare("activation", "The activation is", described, fix, advice, slots=("gate",))

    def _biases(self) -> None:
        def biased(side: Side) -> str:
            slots = [
                slot for slot in ("query", "key", "value", "out", "up", "down") if side.size(f"{slot}_bias")
            ]
            return {0: "no projection", 6: "every projection"}.get(len(slots)) or ", ".join(slots)

        goal = biased(self._goal)
        is_partial = goal not in ("no projection", "every projection")
        advice = "TE's bias=True gives all six a bias, so hold the others at zero" if is_partial else ""
        fix = None if is_partial else {"bias": goal == "every projection"}
        self._compare("bias", "There is a bias on", biased, fix, advice, slots=("_bias",))

    def _mask(self) -> None:
        te, goal = self._te.form.mask, self._goal.form.mask
        if (
            te.reach is None
            and goal.reach is None
            and te.rows.shape == goal.rows.shape
            and torch.equal(te.rows, goal.rows)
        ):
            return
        fix: dict[str, Any] = {}
        if goal.reach and te.reach:
            if (goal.reach[1] == 0) != (te.reach[1] == 0):
                fix["self_attn_mask_type"] = "causal" if goal.reach[1] == 0 else "no_mask"
            if max(*goal.reach, *te.reach) > 0:
                fix["window_size"] = goal.reach
        polarity = (
            "In TE's masks True hides a token, and in torch's attention True keeps it, so invert the mask"
        )
        advice = "" if fix else "Give TE the same attention_mask, with self_attn_mask_type='arbitrary'"
        is_said = self._compare(next(iter(fix), "mask"), "The mask lets a token see", _seen, fix, advice)
        if is_said and (te.is_inverted or goal.is_inverted):
            self._found[-1] = Difference("mask", f"{self._found[-1].text.partition('. ')[0]}. {polarity}")

    def _qk_norm(self) -> None:
        def kind(side: Side) -> str:
            norm, span = side.form.norms.get("qk"), side.size("key_gain")
            if norm is None:
                return "absent"
            if span > side.form.wiring.head_size or side.size("query_gain") > side.form.wiring.head_size:
                return f"{norm.kind} across all heads"
            if norm.summed > 1:
                return "a scaling to unit length"
            return norm.kind if span else f"{norm.kind} without weights"

        te, goal = (side.form for side in (self._te, self._goal))
        types = {
            "absent": None,
            "RMSNorm": "RMSNorm",
            "LayerNorm": "LayerNorm",
            "a scaling to unit length": "L2Normalization",
        }
        fix: dict[str, Any] = {"qk_norm_type": types[kind(self._goal)]} if kind(self._goal) in types else {}
        if fix and "qk" in goal.norms and "qk" not in te.norms:
            fix["qk_norm_eps"] = goal.norms["qk"].eps
        if fix and goal.qk_norm_before_rope is not None and te.qk_norm_before_rope is None:
            fix["qk_norm_before_rope"] = goal.qk_norm_before_rope
        slots = ("query_gain", "key_gain", "query_shift", "key_shift")
        advice = "Set qk_norm_type='RMSNorm' and hold its weights at 1" * (
            kind(self._goal) == "RMSNorm without weights"
        )
        self._compare("qk_norm_type", "The norm of queries and keys is", kind, fix, advice, slots)
        if "qk" in te.norms and "qk" in goal.norms:
            self._argument("qk_norm_eps", "The QK norm's epsilon is", lambda side: side.form.norms["qk"].eps)
        if None not in (te.qk_norm_before_rope, goal.qk_norm_before_rope):
            self._compare(
                "qk_norm_before_rope",
                "The QK norm comes",
                lambda side: "before RoPE" if side.form.qk_norm_before_rope else "after RoPE",
                {"qk_norm_before_rope": goal.qk_norm_before_rope},
            )

    def _rope(self) -> None:
        te, goal = self._te.form.rope, self._goal.form.rope
        size = self._goal.form.wiring.head_size
        if te is None or goal is None:
            fix = {"rotary_pos_emb": None} if goal is None else dict(_table_arguments(goal, size))
            advice = "Call the layer without rotary_pos_emb"
            if goal:
                advice = f"Call the layer with rotary_pos_emb={_TABLE}({size}, {_spell(fix)})(length)"
                advice += ", and set rotary_pos_interleaved=True" * goal.is_interleaved + _SCALED * (
                    not goal.is_plain
                )
                fix |= {"rotary_pos_interleaved": True} if goal.is_interleaved else {}
            self._compare(
                "rotary_pos_emb", "RoPE is", lambda side: _rope_in_words(side.form.rope), fix, advice
            )
            return

        def compare(
            name: str, subject: str, value: Callable[[Rope], object], fix: Any, advice: str = ""
        ) -> bool:
            def of(side: Side) -> object:
                assert side.form.rope is not None
                return value(side.form.rope)

            advice = advice or f"Set {name}={fix!r} in the {_TABLE} that makes the layer's rotary_pos_emb"
            return self._compare(name, subject, of, None if fix is None else {name: fix}, advice)

        count, wanted = len(self._found), goal.is_interleaved
        advice = f"Set rotary_pos_interleaved={wanted} on the layer, and interleaved={wanted} on its {_TABLE}"
        if compare("rotary_pos_interleaved", "RoPE pairs", _pairing, wanted, advice):
            self._found[-1].fix.update({"interleaved": wanted} if self._te.is_te_layer else {})
        if not (te.is_rotation and goal.is_rotation) or self._te.form.wiring.head_size != size:
            return
        compare(
            "rotary_percent",
            "The number of channels that RoPE turns is",
            lambda r: 2 * len(r.angles),
            2 * len(goal.angles) / size,
        )
        if te.base and goal.base and abs(te.base / goal.base - 1) > te.error + goal.error:
            compare("rotary_base", "RoPE's base is", lambda r: f"{r.base:,.10g}", goal.base)
        if abs(te.stretch / goal.stretch - 1) > te.error + goal.error:
            advice = (
                f"Set seq_len_interpolation_factor={goal.stretch:g} in the {_TABLE}, with a "
                "pretrained_max_position_embeddings of at least the length divided by that"
            )
            compare(
                "seq_len_interpolation_factor",
                "RoPE divides positions by",
                lambda r: f"{r.stretch:g}",
                goal.stretch,
                advice,
            )
        is_said = len(self._found) > count
        if te.is_plain != goal.is_plain or (not is_said and not te.has_angles_of(goal)):
            advice = _SCALED[2:] if not goal.is_plain else f"Take rotary_pos_emb from a plain {_TABLE}"
            compare("rope_scaling", "RoPE's frequencies are", _frequencies, None, advice)
        elif (
            not is_said
            and len({side.form.mask.rows.shape for side in self._sides}) == 1
            and te.drift_from(goal) > 0.03
        ):
            places = " and ".join(side.place for side in self._sides)
            text = (
                f"RoPE's angles at late positions differ by {te.drift_from(goal):.2g} radians {places}, though they "
                "start alike. Compute positions and angles in fp32 on both sides"
            )
            self._found.append(Difference("rope_precision", text))

    def _dropouts(self) -> None:
        def rate(rates: tuple[float, ...]) -> str:
            return " and ".join(f"{each:g}" for each in dict.fromkeys(rates)) or "0"

        def on_branches(side: Side) -> str:
            rates = side.form.dropouts.hidden
            return rate(rates) + " on one branch only" * (
                len(rates) == 1 and not side.form.wiring.is_parallel
            )

        goal = self._goal.form.dropouts
        fix = {"attention_dropout": max(goal.attention, default=0.0)}
        self._compare(
            "attention_dropout",
            "Dropout is applied to the attention weights at",
            lambda s: rate(s.form.dropouts.attention),
            fix,
        )
        is_plain = on_branches(self._goal) == rate(goal.hidden[:1])
        hidden = {"hidden_dropout": max(goal.hidden, default=0.0)} if is_plain else None
        self._compare("hidden_dropout", "Dropout is applied to the branches' outputs at", on_branches, hidden)
        self._compare(
            "inner_dropout",
            "Dropout is applied inside a branch at",
            lambda side: rate(side.form.dropouts.inner),
        )
        self._compare(
            "drop_path_rate",
            "Randomness other than dropout, such as stochastic depth, is",
            lambda side: "on" if side.form.dropouts.has_other_randomness else "off",
            None if goal.has_other_randomness else {"drop_path_rate": 0.0},
            "Set drop_path_rate to the same rate" * goal.has_other_randomness,
        )

    def _partnerless(self) -> None:
        layouts = [side.survey.layout for side in self._sides]
        odd = self._odd_slots() - self._explained
        for side, own, other in zip(self._sides, layouts, reversed(layouts), strict=True):
            strays = [name for name in own.others if own.shapes[name] != other.shapes.get(name)]
            if names := [*own.names(*sorted(odd)), *strays]:
                text = f"{', '.join(names)} {side.place} {'have' if names[1:] else 'has'} no partner"
                self._found.append(Difference("weights", text + f". {_NO_ARGUMENT}" * self._te.is_te_layer))

    def _unexplained(self) -> None:
        """What one block does beyond its form. If the forms differ, so may what two blocks do beyond them."""
        if any(side.survey.layout.others for side in self._sides):
            return
        for branch, words in (("attention", "attention"), ("mlp", "the MLP")):
            if not all(side.form.describes(branch) for side in self._sides):
                continue
            first, second = (side.survey.misfits[branch] for side in self._sides)
            odd = [side for side in self._sides if side.survey.misfits[branch].norm() > _MISFIT]
            is_alike = first.shape == second.shape and (first - second).norm() < _MISFIT
            if odd and not is_alike and (len(odd) == 1 or not self._found):
                places = " and ".join(side.place for side in odd)
                text = f"No setting that was measured explains a difference that lies in {words} {places}"
                self._found.append(Difference(branch, text))


class _Several(str):
    """The values of a setting that is not the same throughout a block."""


_SCALED = f". TE's {_TABLE} cannot scale frequencies, so build rotary_pos_emb from the model's own inv_freq"


def _spell(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def _seen(side: Side) -> str:
    mask: Mask = side.form.mask
    if mask.reach is None:
        count = int(mask.rows[1].sum())
        return (
            "only the future" if mask.is_inverted else f"an irregular {count} of {mask.rows.shape[1]} tokens"
        )
    back, ahead = mask.reach
    past = "all earlier tokens" if back < 0 else f"{back} earlier tokens"
    future = {0: "none of the future (causal)", -1: "all of the future"}.get(ahead, f"{ahead} of the future")
    return f"{past} with {future}"


def _table_arguments(rope: Rope, head_size: int) -> Iterator[tuple[str, Any]]:
    yield "rotary_base", rope.base or 10000.0
    if 2 * len(rope.angles) != head_size:
        yield "rotary_percent", 2 * len(rope.angles) / head_size
    if rope.is_interleaved:
        yield "interleaved", True


def _rope_in_words(rope: Rope | None) -> str:
    return "absent" if rope is None else "present" + (f" with base {rope.base:,.10g}" if rope.base else "")


def _pairing(rope: Rope) -> str:
    pairing = "neighbouring channels (interleaved)" if rope.is_interleaved else "the two halves of a head"
    return pairing + ", with angles that were laid out for the other pairing," * (not rope.is_rotation)


def _frequencies(rope: Rope) -> str:
    kind = "a plain geometric series" if rope.is_plain else "scaled, as Llama 3 and YaRN do,"
    return f"{kind} down to {float(rope.angles[-1]):.3g}"
