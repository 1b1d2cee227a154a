"""Compares one TE layer with the block that it is to replace, on an example and with no training.

It first measures the settings of both, which names a wrong argument directly. Only if those match does it
compare their values, which catches whatever is not a known setting.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.errors import InputError
from guardtrain.numerics import rng
from guardtrain.numerics.blocks import weights_of
from guardtrain.numerics.norms import floats
from guardtrain.parity.calling import Arguments, Caller
from guardtrain.parity.capture import Call, Results
from guardtrain.parity.compare import AMPLIFIED_ROUNDING, Comparison, Verdict
from guardtrain.parity.measure import BudgetNote
from guardtrain.parity.pair import Named, Pair, PairCache, Settings
from guardtrain.parity.rerun import Refusal, rerun
from guardtrain.parity.result import Parity, percent
from guardtrain.parity.survey.contrast import Difference

BF16_ROUNDING = 2.0**-8
COPY = (
    "Their weights differ. To copy yours, call load_state_dict(result.weights, strict=False) on the TE side"
)
_MASKS = (
    "TE reads attention_mask only if self_attn_mask_type is 'arbitrary' or has 'padding' in it, and True there "
    "hides a token"
)
_SIDES = {"live": ("The TE layer", "te_kwargs"), "reference": ("Your block", "block_kwargs")}


@contextmanager
def must_run(name: str, option: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise InputError(
            f"{name} does not run on example_input: {error.__cause__!r}. Check the input's shape, and give any other "
            f"arguments as {option}."
        ) from error.__cause__


class Layers:
    """`others` has each side's arguments after the hidden states `x`, under `live` and `reference`."""

    def __init__(
        self,
        te_layer: nn.Module,
        my_block: nn.Module,
        x: Tensor,
        others: dict[str, Arguments],
        settings: Settings,
    ) -> None:
        self._settings, self._others = settings, others
        self._call = Call(((x,), others), weights_of(te_layer), x.device, None, results=Results([], {0: x}))
        places = "in the TE layer", "in your block"
        self._pair = Pair(te_layer, my_block, self._call, settings, PairCache(), places=places)
        for side in _SIDES:
            self._pair.arrange[side] = partial(_arrange, side, partial(Caller(), getattr(self._pair, side)))

    def compare(self) -> Parity:
        pair, call = self._pair, self._call
        # Settings first: a layer that reads its input in another order may not even accept the example.
        with must_run(*_SIDES["reference"]):
            found = pair.mapping_obstacles() or pair.differences(has_diverged=False)
        was_compared = not (found and pair.cache.refusal)
        if not was_compared:  # if the input is what is wrong, raise that, and report no difference
            self._run("live", call.weights, call, call.dtype)
        found += self._cross_attention()
        weights = pair.reference_weights_as_live()
        notes: list[str] = []
        if not found:
            found, notes = self._by_values(weights)
        if not found:
            return Parity(True, weights=weights, notes=tuple(notes))
        fixes = {name: value for each in found for name, value in each.fix.items()}
        notes += [_MASKS] * (not fixes and self._others["live"][1].get("attention_mask") is not None)
        matters, note = self._weigh(found, weights)
        texts = tuple(each.text for each in found)
        return Parity(False, texts, fixes, weights, (*notes, *[note] * was_compared), was_compared, matters)

    def _weight_sets(self, block_weights: Named | None) -> list[Named]:
        """The layer's, the block's if they are others, and random ones that make attention sharp, as training does."""
        own, width = self._call.weights, self._call.inputs[0][0].shape[-1]
        cast = {name: weight.to(own[name]) for name, weight in (block_weights or {}).items()}
        large = {
            name: torch.randn_like(w) * width**-0.5 if w.ndim > 1 else w.detach() + 0.1 * torch.randn_like(w)
            for name, w in own.items()
        }
        return [
            own,
            *[cast] * any(not torch.equal(weight, own[name]) for name, weight in cast.items()),
            large,
        ]

    def _by_values(self, block_weights: Named | None) -> tuple[list[Difference], list[str]]:
        """The differences in outputs and gradients, and notes."""
        call, weight_sets, worst = self._call, self._weight_sets(block_weights), 0.0
        self._reference_output(call)  # raises a helpful error if the block does not take the example
        output = self._run("live", call.weights, call).outputs[0]
        for weights in weight_sets:
            verdict = self._judge(replace(call, weights=weights, output_grads={0: torch.randn_like(output)}))
            worst = max(worst, verdict.ratio, verdict.fp32_ratio or 0)
            if verdict.cause:
                break
        left_out: list[str] = [note for note in verdict.notes if isinstance(note, BudgetNote)]
        if not verdict.cause:
            agreement = f"Outputs and gradients agree within {worst:.1f}x rounding noise"
            return [], [agreement, *left_out, *[COPY] * (len(weight_sets) == 3)]
        sentences = [f"The {verdict.tensor or 'gradient'} differs by {worst:,.0f}x rounding noise"]
        sentences += [AMPLIFIED_ROUNDING] * (verdict.cause == "precision")
        sentences += [note for note in verdict.notes if note not in left_out]
        setting = "dropout" if verdict.other_dropout else "values"
        return verdict.differences or [Difference(setting, ". ".join(sentences))], left_out

    def _judge(self, call: Call) -> Verdict:
        """Fill in the TE layer's results, as `capture.py` would have in training, and compare the block with them."""
        call.streams = streams = rng.capture(call.device)
        call.results = self._run("live", call.weights, call)
        call.is_random = rng.has_moved(streams, call.device)
        verdict = Comparison(self._pair, call, self._settings).verdict(thorough=True)
        if verdict.direction == "forward" and not self._pair.cache.is_random:
            verdict.notes += _few_tokens_note(
                call.results.outputs[0], self._reference_output(call.forward_only())
            )
        return verdict

    def _weigh(self, found: Sequence[Difference], block_weights: Named | None) -> tuple[bool, str]:
        """Whether the differences matter, and a sentence on that. It is their share of what the block adds."""
        pair, x, sizes = self._pair, self._call.inputs[0][0], []
        is_measurable = not any(
            "drop" in each.setting or each.setting == "attn_input_format" for each in found
        )
        if not is_measurable or pair.mapping_obstacles():
            return True, "As it is, the TE layer would train another model"
        for weights in self._weight_sets(block_weights)[-2:]:
            call = replace(self._call, weights=weights)
            call.output_grads = {
                0: torch.randn_like(self._run("live", weights, call, torch.float32, False).outputs[0])
            }
            state = pair.reference_state(weights, torch.float32)
            ours = self._run("live", weights, call, torch.float32, False)
            theirs = self._run("reference", state, call, torch.float32, False)
            for a, b, through in (
                (ours.outputs[0], theirs.outputs[0], x),
                (ours.input_grads[0], theirs.input_grads[0], call.output_grads[0]),
            ):
                added = min(b.norm(), (b - through).norm()) if b.shape == through.shape else b.norm()
                sizes.append(float((a - b).norm() / added) if a.shape == b.shape else 1.0)
        size = max(sizes)
        meaning = (
            "less than bf16's rounding, so it is unlikely to matter"
            if size < BF16_ROUNDING
            else "which matters"
        )
        return (
            not size < BF16_ROUNDING,
            f"On this input, that changes the layer's effect by {percent(size)}, {meaning}",
        )

    def _cross_attention(self) -> list[Difference]:
        """Whether the first token sees as much of an encoder's output on both sides. That needs no mapping."""
        source, inputs = self._others["live"][1].get("encoder_output"), floats(self._call.inputs)
        if source is None:
            return []

        def seen(side: str, **options: Any) -> int:
            args, kwargs = self._others[side]
            call = replace(
                self._call, inputs=(self._call.inputs[0], self._others | {side: (args, kwargs | options)})
            )
            call.output_grads = {0: torch.zeros_like(inputs[0])}
            call.output_grads[0][0, 0].normal_()
            call.results = Results([], {i: t for i, t in enumerate(inputs) if i and t.shape == source.shape})
            grads = self._run(
                side, weights_of(getattr(self._pair, side)), call, torch.float32, False
            ).input_grads
            return max(int(grad.any(-1).sum()) for grad in grads.values())

        if (ours := seen("live")) == (theirs := seen("reference")):
            return []
        text = (
            f"In cross-attention, the mask lets the first token see {ours} of the encoder's positions in the TE layer "
            f"and {theirs} in your block"
        )
        for kind in ("no_mask", "causal"):
            if seen("live", enc_dec_attn_mask_type=kind) == theirs:
                fix = {"enc_dec_attn_mask_type": kind}
                return [
                    Difference("enc_dec_attn_mask_type", f"{text}. Set enc_dec_attn_mask_type={kind!r}", fix)
                ]
        return [Difference("enc_dec_attn_mask_type", f"{text}. Give TE the same enc_dec_attn_mask")]

    def _run(
        self,
        side: str,
        state: Named,
        call: Call,
        dtype: torch.dtype | None = None,
        is_training: bool | None = None,
    ) -> Results:
        module = getattr(self._pair, side)
        prepare = None if is_training is None else lambda copy: copy.train(is_training)
        with must_run(*_SIDES[side]):
            return rerun(module, state, call, dtype=dtype, arrange=self._pair.arrange[side], prepare=prepare)

    def _reference_output(self, call: Call) -> Tensor:
        return self._run("reference", self._pair.reference_state(call.weights, None), call).outputs[0]


def _arrange(side: str, adapt: Any, args: tuple[Any, ...], others: dict[str, Arguments]) -> Arguments:
    """Picks one side's arguments from a call of `Layers`."""
    more, kwargs = others[side]
    args, added = adapt((*args, *more), kwargs)
    return args, added | kwargs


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
