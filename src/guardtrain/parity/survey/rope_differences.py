"""How the RoPE of two blocks differs, and which argument of TE's table would end that."""

from collections.abc import Callable
from typing import Any

from guardtrain.parity.survey.config import Rope
from guardtrain.parity.survey.contrast import Contrast, Difference, Side, spell

TABLE_ARGUMENTS = (
    *("rotary_base", "rotary_percent", "interleaved", "seq_len_interpolation_factor"),
    *("pretrained_max_position_embeddings", "rotary_pos_emb"),
)
"""The fixes that are no arguments of the layer. The last stands for having no table at all."""
_TABLE = "RotaryPositionEmbedding"
_SCALED = f". TE's {_TABLE} cannot scale frequencies, so build rotary_pos_emb from the model's own inv_freq"


def compare_ropes(contrast: Contrast) -> None:
    te, goal = contrast.te.config.rope, contrast.goal.config.rope
    size = contrast.goal.config.wiring.head_size
    if te is None or goal is None:
        fix = {"rotary_pos_emb": None} if goal is None else table_arguments(goal, size)
        advice = "Call the layer without rotary_pos_emb"
        if goal:
            advice = f"Call the layer with rotary_pos_emb={_TABLE}({size}, {spell(fix)})(length)"
            advice += ", and set rotary_pos_interleaved=True" * goal.is_interleaved + _SCALED * (
                not goal.is_plain
            )
            fix |= {"rotary_pos_interleaved": True} if goal.is_interleaved else {}
        contrast.compare(
            "rotary_pos_emb", "RoPE is", lambda side: _rope_in_words(side.config.rope), fix, advice
        )
        return

    def compare(name: str, subject: str, value: Callable[[Rope], object], fix: Any, advice: str = "") -> bool:
        def of(side: Side) -> object:
            assert side.config.rope is not None
            return value(side.config.rope)

        advice = advice or f"Set {name}={fix!r} in the {_TABLE} that makes the layer's rotary_pos_emb"
        return contrast.compare(name, subject, of, None if fix is None else {name: fix}, advice)

    count, wanted = len(contrast.found), goal.is_interleaved
    advice = f"Set rotary_pos_interleaved={wanted} on the layer, and interleaved={wanted} on its {_TABLE}"
    if compare("rotary_pos_interleaved", "RoPE pairs", _pairing, wanted, advice):
        contrast.found[-1].fix.update({"interleaved": wanted} if contrast.te.is_te_layer else {})
    if not (te.is_rotation and goal.is_rotation) or contrast.te.config.wiring.head_size != size:
        return
    compare(
        "rotary_percent",
        "The number of channels that RoPE turns is",
        lambda r: 2 * len(r.angles),
        2 * len(goal.angles) / size,
    )
    error = 2 * (te.error + goal.error)  # each was measured, and then rounded
    if te.base and goal.base and abs(te.base / goal.base - 1) > error:
        compare("rotary_base", "RoPE's base is", lambda r: f"{r.base:,.10g}", goal.base)
    if abs(te.stretch / goal.stretch - 1) > error:
        fix = _stretching(goal)
        contrast.compare(
            "seq_len_interpolation_factor",
            "RoPE divides positions by",
            lambda side: f"{(te if side is contrast.te else goal).stretch:g}",
            fix,
            f"Set {spell(fix)} in the {_TABLE}",
        )
    is_said = len(contrast.found) > count
    if te.is_plain != goal.is_plain or (not is_said and not te.has_angles_of(goal)):
        advice = _SCALED[2:] if not goal.is_plain else f"Take rotary_pos_emb from a plain {_TABLE}"
        compare("rope_scaling", "RoPE's frequencies are", _frequencies, None, advice)
    elif (
        not is_said
        and len({side.config.mask.rows.shape for side in contrast.sides}) == 1
        and te.drift_from(goal) > 0.03
    ):
        places = " and ".join(side.place for side in contrast.sides)
        text = (
            f"RoPE's angles at late positions differ by {te.drift_from(goal):.2g} radians {places}, though they "
            "start alike. Compute positions and angles in fp32 on both sides"
        )
        contrast.found.append(Difference("rope_precision", text))


def table_arguments(rope: Rope, head_size: int) -> dict[str, Any]:
    arguments: dict[str, Any] = {"rotary_base": rope.base or 10000.0}
    if 2 * len(rope.angles) != head_size:
        arguments["rotary_percent"] = 2 * len(rope.angles) / head_size
    if rope.is_interleaved:
        arguments["interleaved"] = True
    return arguments | (_stretching(rope) if rope.stretch != 1 else {})


def _stretching(rope: Rope) -> dict[str, Any]:
    """TE's table stretches by this factor only as long as it is no longer than the two multiplied."""
    arguments = {"seq_len_interpolation_factor": rope.stretch, "pretrained_max_position_embeddings": 2**20}
    return dict.fromkeys(arguments) if rope.stretch == 1 else arguments


def _rope_in_words(rope: Rope | None) -> str:
    return "absent" if rope is None else "present" + (f" with base {rope.base:,.10g}" if rope.base else "")


def _pairing(rope: Rope) -> str:
    pairing = "neighbouring channels (interleaved)" if rope.is_interleaved else "the two halves of a head"
    return pairing + ", with angles that were laid out for the other pairing," * (not rope.is_rotation)


def _frequencies(rope: Rope) -> str:
    kind = "a plain geometric series" if rope.is_plain else "scaled, as Llama 3 and YaRN do,"
    return f"{kind} down to {float(rope.angles[-1]):.3g}"
