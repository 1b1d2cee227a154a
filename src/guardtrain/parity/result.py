"""What `check_parity` returns."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from guardtrain.parity.survey.rope_differences import TABLE_ARGUMENTS


@dataclass(frozen=True, repr=False)
class Parity:
    """What `check_parity` found. It prints as a report, and is true if the two agree.

    Example:
        result = guardtrain.check_parity(te_layer, my_block, example_input)
        if not result:
            print(*result.differences, sep="\\n")
            print("Build the layer with", result.layer_fixes)

    Args:
        agrees: Whether the two compute the same function, up to rounding.
        differences: Each difference in words, with both values and what to do about it.
        fixes: The arguments to change, by name. `layer_fixes` has those of `TransformerLayer` alone, and
            `rope_fixes` those of `RotaryPositionEmbedding`. A difference for which TE has no argument has no
            entry. For whole models, they are those that all layers need.
        weights: Your weights in the TE side's names and layout, for
            `te_layer.load_state_dict(result.weights, strict=False)`. None unless every weight could be
            paired.
        notes: Remarks, such as how closely they agree and what the memory budget left out.
        was_compared: False if the weights could not be paired at all. `agrees` is then False too, and
            `differences` says why.
        matters: False if they agree, or if on this input they differ by less than bf16's rounding.
        layers: For whole models, the result of each layer, under its name in the TE model.
    """

    agrees: bool
    differences: tuple[str, ...] = ()
    fixes: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] | None = None
    notes: tuple[str, ...] = ()
    was_compared: bool = True
    matters: bool = False
    layers: dict[str, "Parity"] = field(default_factory=dict)

    @property
    def layer_fixes(self) -> dict[str, Any]:
        return {name: value for name, value in self.fixes.items() if name not in TABLE_ARGUMENTS}

    @property
    def rope_fixes(self) -> dict[str, Any]:
        return {n: value for n, value in self.fixes.items() if n in TABLE_ARGUMENTS and n != "rotary_pos_emb"}

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        sides = "The TE model and yours" if self.layers else "The TE layer and your block"
        verdict = "compute the same function." if self.agrees else "differ:"
        verdict = verdict if self.was_compared else "could not be compared:"
        listed = [f"{number}. {text}." for number, text in enumerate(self.differences, 1)]
        return "\n".join([f"{sides} {verdict}", *listed, *(f"{note}." for note in self.notes)])


def percent(share: float) -> str:
    """To two digits, as 130% or 0.0042%."""
    return f"{float(f'{100 * share:.2g}'):g}%"
