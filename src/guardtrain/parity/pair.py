"""A module and its reference: how the weights of one are given to the other, and which of their settings differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.errors import cause_of
from guardtrain.numerics import rng
from guardtrain.numerics.blocks import plain_name, weights_of
from guardtrain.numerics.norms import floats
from guardtrain.parity.calling import (
    Arguments,
    Arrange,
    Caller,
    as_given,
    for_other_layer,
    is_te_layer,
    is_written_in,
)
from guardtrain.parity.capture import Call
from guardtrain.parity.cutting import Footprint
from guardtrain.parity.modes import MatmulFormat
from guardtrain.parity.rerun import Refusal, refusing, rerun
from guardtrain.parity.survey import Survey, survey
from guardtrain.parity.survey.black_box import BlackBox, Unrecognised
from guardtrain.parity.survey.contrast import Difference, Side, te_and_goal
from guardtrain.parity.survey.differences import differences
from guardtrain.parity.survey.layout import BRANCHES
from guardtrain.parity.survey.trial import tried

WeightMap = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
Named = dict[str, Tensor]


@dataclass(frozen=True)
class Settings:
    """The options of a comparison. `DivergenceProbe` describes them. The budget is in bytes."""

    threshold: float
    memory_budget: int
    mapping: WeightMap | None = None
    device: torch.device | None = None
    matmul: MatmulFormat | None = None
    reference_kwargs: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None


@dataclass
class PairCache:
    """What is kept about a pair from one call to the next. It holds neither module, so a reference can be freed."""

    caller: Caller = field(default_factory=Caller)
    surveys: tuple[Survey, Survey] | None = None
    refusal: str | None = None
    """Why the survey failed, if it did."""
    is_current: bool = False
    """Whether the survey was tried in this step. A block's layout stays the same, but its settings may change."""
    is_random: bool = False
    """Whether either side has dropout, or other randomness that changes its results."""
    excused: set[object] = field(default_factory=set)
    """What the last comparison took for an accident. If it comes again at once, it is none."""


def as_weight_map(mapping: Mapping[str, str] | WeightMap | None) -> WeightMap | None:
    if not isinstance(mapping, Mapping):
        return mapping
    return lambda tensors: {mapping.get(name, name): tensor for name, tensor in tensors.items()}


def shared_buffers(
    live: nn.Module, reference: nn.Module, dtype: torch.dtype | None, values: Named | None = None
) -> Named:
    """The buffers that the reference should run with, among those that both modules have.

    A buffer that is saved in checkpoints is state, so it takes the live value. Any other, such as a RoPE
    table, is part of the function, so it keeps the reference's own value, in the live buffer's precision.
    """
    ours = {plain_name(name): buffer for name, buffer in live.named_buffers()} | (values or {})
    # Not by state_dict(): on a sharded module it would free the weights that backward still needs.
    loaded = {
        plain_name(f"{prefix}.{name}".lstrip("."))
        for prefix, module in reference.named_modules()
        for name in pytorch.persistent_buffer_names(module)
    }
    return {
        name: ours[name] if name in loaded else buffer.to(ours[name].device, dtype or ours[name].dtype)
        for name, buffer in ((plain_name(n), b) for n, b in reference.named_buffers())
        if name in ours and (name in loaded or buffer.is_floating_point())
    }


def _in_order(ours: Named, theirs: Named) -> dict[str, str]:
    """The weights of a norm, a linear layer or the two together are paired by their shapes, and then by their order."""
    first, second = (
        [n for n, w in sorted(each.items(), key=lambda item: item[1].shape)] for each in (ours, theirs)
    )
    is_small = sum(weight.ndim > 1 for weight in ours.values()) <= 1 and ours.keys() != theirs.keys()
    is_alike = [ours[name].shape for name in first] == [theirs[name].shape for name in second]
    return dict(zip(first, second, strict=True)) if is_small and is_alike else {}


class Pair:
    """Pairs the weights by the user's mapping, or by name if the names match, or else by a survey of both modules.

    `places` are the words by which messages refer to the two sides.
    """

    def __init__(
        self,
        live: nn.Module,
        reference: nn.Module,
        call: Call,
        settings: Settings,
        cache: PairCache,
        may_survey: bool = True,
        places: tuple[str, str] = ("in the model", "in the reference"),
    ) -> None:
        self.live, self.reference, self.places = live, reference, places
        self.arrange: dict[str, Arrange] = {
            "live": as_given,
            "reference": for_other_layer(live, reference, self._for_reference),
        }
        """For each side, a function from the call's arguments to those that it takes."""
        self._call, self._settings, self.cache, self._may_survey = call, settings, cache, may_survey
        self._order = {} if settings.mapping else _in_order(call.weights, weights_of(reference))
        self._mapping = settings.mapping or as_weight_map(self._order) or dict
        self._mapping_error = self._mapping_problem()
        self.has_found_mapping = self._mapping_error is not None and settings.mapping is None
        """Whether the mapping has to come from the surveys."""

    def _for_reference(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        given = self._settings.reference_kwargs or {}
        given = dict(given(*args, **kwargs) if callable(given) else given)
        args, taken = self.cache.caller(self.reference, args, kwargs | given)
        return args, taken | given

    def mapping_obstacles(self) -> list[Difference]:
        """Nothing if the reference can take the live weights. Otherwise why not, with any other known difference."""
        if self._mapping_error is None:
            return []
        cache = self.cache
        if self.has_found_mapping and (cache.surveys or (cache.refusal is None and self._survey())):
            assert cache.surveys is not None
            ours, theirs = cache.surveys
            return [] if ours.layout.fits(theirs.layout) else self._tried(differences(*self._sides()))
        text = self._mapping_error
        # A reference that cannot even be called has not been shown to differ. Then this raises.
        own, call = weights_of(self.reference), self._call.forward_only()
        if not any(weight.is_meta for weight in own.values()):
            rerun(
                self.reference,
                own,
                call,
                dtype=call.dtype,
                device=self._settings.device,
                arrange=self.arrange["reference"],
            )
        if self.has_found_mapping:
            text += (
                f". No mapping could be found by experiment, because {cache.refusal}. Give one as `mapping`"
            )
        return [Difference("weights", text)]

    def differences(self, has_diverged: bool) -> list[Difference]:
        """The settings in which the surveys differ. With `has_diverged`, a wrong mapping is named too."""
        if not self._may_survey or not self._survey():
            return []
        found = differences(*self._sides())
        if self.has_found_mapping:
            return self._tried(found)
        # A mapping may permute queries and keys to make up for another pairing in RoPE, which is no mistake.
        slots = self._misplaced()
        if {"query", "key"} <= set(slots):
            found = [each for each in found if each.setting != "rotary_pos_interleaved" or has_diverged]
        if has_diverged and slots:
            advice = "Leave out the mapping, and it is found by experiment" if self._settings.mapping else ""
            text = f"The weights of {', '.join(slots)} do not arrive where they are used {self.places[1]}"
            found.append(Difference("mapping", ". ".join(filter(None, [text, advice]))))
        return self._tried(found)

    def _tried(self, found: list[Difference]) -> list[Difference]:
        live, reference = self._sides()
        te, goal = te_and_goal(live, reference)
        device = (te is reference and self._settings.device) or self._call.device
        # The layer reads its input as the goal does, and the goal may have other arguments for it to ignore.
        call = replace(self._call, inputs=(tuple(floats(self._call.inputs)[:1]), {}))

        def survey_of(layer: nn.Module) -> Survey:
            with refusing():
                return survey(BlackBox(layer, as_given, {}, call, device, self._longest), self.live.training)

        with rng.forked(device):
            return tried(found, te, goal, survey_of)

    def reference_weights_as_live(self) -> Named | None:
        """The reference's own weights in the live module's names and layout, if every one has a counterpart."""
        weights = {name: weight.detach() for name, weight in weights_of(self.reference).items()}
        if any(weight.is_meta for weight in weights.values()):
            return None
        if self.cache.surveys:
            ours, theirs = (each.layout for each in self.cache.surveys)
            return theirs.translate(weights, ours) if ours.fits(theirs) else None
        is_by_name = not self._mapping_error and not self._settings.mapping
        return (
            {name: weights[self._order.get(name, name)] for name in self._call.weights}
            if is_by_name
            else None
        )

    @property
    def is_surveyed(self) -> bool:
        return self.cache.surveys is not None

    def map_weights(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Weights or gradients of the live module, in the reference's names and layout."""
        if self.has_found_mapping and (surveys := self.cache.surveys):
            return surveys[0].layout.translate(tensors, surveys[1].layout)
        return self._mapping(tensors)

    def reference_state(self, weights: Named, dtype: torch.dtype | None) -> Named:
        buffers = (
            {}
            if self.has_found_mapping
            else shared_buffers(self.live, self.reference, dtype, self._call.buffers)
        )
        return buffers | dict(self.map_weights(weights))

    def branches(self) -> dict[str, list[str]] | None:
        """The names of the live weights that make up attention and the MLP."""
        if not (self.has_found_mapping and self.cache.surveys):
            return None
        layout = self.cache.surveys[0].layout
        names = {
            part: layout.names(*slots, *(f"{s}_bias" for s in slots)) for part, slots in BRANCHES.items()
        }
        return {part: [name for name in each if name in self._call.weights] for part, each in names.items()}

    def has_rounded_tables(self, call: Call) -> bool:
        """Whether one side may read its RoPE from 16-bit tables, where the other computes it in fp32."""
        if not self._has_own_ropes:
            return False
        tables = floats((floats(call.inputs)[1:], [*self.live.buffers()], [*self.reference.buffers()]))
        return any(table.element_size() < 4 for table in tables)

    @property
    def rope_allowance(self) -> float:
        """A factor on the noise in fp32. Two correct ways to compute RoPE's angles differ more at later positions."""
        if not (self._has_own_ropes and self.cache.surveys):
            return 1.0
        length = floats(self._call.inputs)[0].shape[0 if self.cache.surveys[0].config.time_first else 1]
        return max(length / 64, 1.0)

    @property
    def _has_own_ropes(self) -> bool:
        surveys = self.cache.surveys
        return self.has_found_mapping and surveys is not None and all(each.config.rope for each in surveys)

    def _mapping_problem(self) -> str | None:
        problem = f"The parameters {self.places[0]} do not map to those {self.places[1]}"
        try:
            given = self._mapping(self._call.weights)
        except (KeyError, RuntimeError) as error:
            return f"{problem} ({cause_of(error)})"
        shapes = [
            {(name, w.shape) for name, w in each.items()} for each in (given, weights_of(self.reference))
        ]
        odd = sorted({name for name, _ in shapes[0] ^ shapes[1]})
        if odd:
            return f"{problem}: {', '.join(odd[:8])}{' and more' * (len(odd) > 8)}"
        # TE has layouts of its own, so names that match by chance say nothing where there is more than one matrix.
        are_te = {is_written_in(side, "transformer_engine") for side in (self.live, self.reference)}
        is_chance = (
            len(are_te) == 2 and not self._settings.mapping and sum(w.ndim > 1 for w in given.values()) > 1
        )
        return problem if is_chance else None

    def _survey(self) -> bool:
        """Survey both sides, at most once in a step. Returns whether both were recognised as transformer blocks."""
        cache, call = self.cache, self._call
        if cache.is_current:
            return cache.refusal is None
        buffers = {} if self.has_found_mapping else shared_buffers(self.live, self.reference, torch.float32)
        sides = [
            (self.live, self.arrange["live"], {}, call, call.device),
            (self.reference, self.arrange["reference"], buffers, call, self._settings.device or call.device),
        ]
        refusals = []
        for stand_in in (None, "attention", "mlp") if self.has_found_mapping else (None,):
            surveys = []
            for side, place in zip(sides, self.places, strict=True):
                try:
                    with rng.forked(side[-1]), refusing():
                        surveys.append(survey(BlackBox(*side, self._longest, stand_in), self.live.training))
                except (Unrecognised, Refusal) as error:
                    refusals.append(f"{place}, {'it raises ' * isinstance(error, Refusal)}{error}")
                    break
            else:
                cache.surveys, refusals = (surveys[0], surveys[1]), []
                break
        cache.refusal, cache.is_current = next(iter(refusals), None), True
        return not refusals

    @property
    def _longest(self) -> int:
        return Footprint(self._call, torch.float32, self._settings.memory_budget).tokens

    def _sides(self) -> list[Side]:
        assert self.cache.surveys is not None
        are_te = map(is_te_layer, (self.live, self.reference))
        return [Side(*each) for each in zip(self.cache.surveys, self.places, are_te, strict=True)]

    def _misplaced(self) -> list[str]:
        """The slots, such as `query`, that the user's mapping or the names fill differently than the surveys would."""
        assert self.cache.surveys is not None
        ours, theirs = (each.layout for each in self.cache.surveys)
        if not ours.fits(theirs):
            return []
        weights = {name: torch.randn(shape, device=self._call.device) for name, shape in ours.shapes.items()}
        mapped = self.map_weights(weights)
        return [
            slot
            for slot in ours.slots
            if not torch.equal(ours.read(weights, slot), theirs.read(mapped, slot))
        ]
