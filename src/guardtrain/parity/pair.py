"""A module and its reference: how the weights of one are given to the other, and which of their settings differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.errors import cause_of
from guardtrain.numerics import rng
from guardtrain.numerics.blocks import plain_name
from guardtrain.numerics.norms import floats
from guardtrain.parity.calling import Arrange, Caller, as_given, for_other_layer, is_te_layer
from guardtrain.parity.capture import Call
from guardtrain.parity.cutting import Footprint
from guardtrain.parity.modes import MatmulFormat
from guardtrain.parity.rerun import REFUSALS
from guardtrain.parity.survey import Survey, survey
from guardtrain.parity.survey.black_box import BlackBox, Unrecognised
from guardtrain.parity.survey.contrast import Difference, Side
from guardtrain.parity.survey.differences import differences
from guardtrain.parity.survey.layout import ATTENTION, MLP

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


@dataclass
class PairCache:
    """What is kept about a pair from one call to the next. It holds neither module, so a reference can be freed."""

    caller: Caller = field(default_factory=Caller)
    surveys: tuple[Survey, Survey] | None = None
    refusal: str | None = None
    """Why the survey failed, if it did."""
    is_current: bool = False
    """Whether the survey was tried in this step. A block's layout stays the same, but its settings may change."""


def as_weight_map(mapping: Mapping[str, str] | WeightMap | None) -> WeightMap | None:
    if not isinstance(mapping, Mapping):
        return mapping
    return lambda tensors: {mapping.get(name, name): tensor for name, tensor in tensors.items()}


def weights_of(module: nn.Module) -> Named:
    return {plain_name(name): weight for name, weight in module.named_parameters()}


def shared_buffers(live: nn.Module, reference: nn.Module, dtype: torch.dtype | None) -> Named:
    """The buffers that the reference should run with, among those that both modules have.

    A buffer that is saved in checkpoints is state, so it takes the live value. Any other, such as a RoPE
    table, is part of the function, so it keeps the reference's own value, in the live buffer's precision.
    """
    ours = {plain_name(name): buffer for name, buffer in live.named_buffers()}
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
            "reference": for_other_layer(live, reference, partial(cache.caller, reference)),
        }
        """For each side, a function from the call's arguments to those that it takes."""
        self._call, self._settings, self._cache, self._may_survey = call, settings, cache, may_survey
        self._mapping_error = self._mapping_problem()
        self.has_found_mapping = self._mapping_error is not None and settings.mapping is None
        """Whether the mapping has to come from the surveys."""

    def mapping_obstacles(self) -> list[Difference]:
        """Nothing if the reference can take the live weights. Otherwise why not, with any other known difference."""
        if self._mapping_error is None:
            return []
        cache = self._cache
        if self.has_found_mapping and (cache.surveys or (cache.refusal is None and self._survey())):
            assert cache.surveys is not None
            ours, theirs = cache.surveys
            return [] if ours.layout.fits(theirs.layout) else differences(*self._sides())
        text = self._mapping_error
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
            return found
        # A mapping may permute queries and keys to make up for another pairing in RoPE, which is no mistake.
        slots = self._misplaced()
        if {"query", "key"} <= set(slots):
            found = [each for each in found if each.setting != "rotary_pos_interleaved" or has_diverged]
        if has_diverged and slots:
            advice = "Leave out the mapping, and it is found by experiment" if self._settings.mapping else ""
            text = f"The weights of {', '.join(slots)} do not arrive where they are used {self.places[1]}"
            found.append(Difference("mapping", ". ".join(filter(None, [text, advice]))))
        return found

    @property
    def is_surveyed(self) -> bool:
        return self._cache.surveys is not None

    @property
    def has_relu(self) -> bool:
        return any(each.config.activation == "ReLU" for each in self._cache.surveys or ())

    def map_weights(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Weights or gradients of the live module, in the reference's names and layout."""
        if self.has_found_mapping and (surveys := self._cache.surveys):
            return surveys[0].layout.translate(tensors, surveys[1].layout)
        return (self._settings.mapping or dict)(tensors)

    def reference_state(self, weights: Named, dtype: torch.dtype | None) -> Named:
        buffers = {} if self.has_found_mapping else shared_buffers(self.live, self.reference, dtype)
        return buffers | dict(self.map_weights(weights))

    def branches(self) -> dict[str, list[str]] | None:
        """The names of the live weights that make up attention and the MLP."""
        if not (self.has_found_mapping and self._cache.surveys):
            return None
        layout = self._cache.surveys[0].layout
        parts = {"attention": ATTENTION, "mlp": MLP}
        return {
            part: layout.names(*slots, *(f"{slot}_bias" for slot in slots)) for part, slots in parts.items()
        }

    def has_rounded_tables(self, call: Call) -> bool:
        """Whether one side may read its RoPE from 16-bit tables, where the other computes it in fp32."""
        if not self._has_own_ropes:
            return False
        tables = floats((floats(call.inputs)[1:], [*self.live.buffers()], [*self.reference.buffers()]))
        return any(table.element_size() < 4 for table in tables)

    @property
    def rope_allowance(self) -> float:
        """A factor on the noise in fp32. Two correct ways to compute RoPE's angles differ more at later positions."""
        if not (self._has_own_ropes and self._cache.surveys):
            return 1.0
        length = floats(self._call.inputs)[0].shape[0 if self._cache.surveys[0].config.time_first else 1]
        return max(length / 64, 1.0)

    @property
    def _has_own_ropes(self) -> bool:
        surveys = self._cache.surveys
        return self.has_found_mapping and surveys is not None and all(each.config.rope for each in surveys)

    def _mapping_problem(self) -> str | None:
        problem = f"The parameters {self.places[0]} do not map to those {self.places[1]}"
        try:
            given = (self._settings.mapping or dict)(self._call.weights)
        except (KeyError, RuntimeError) as error:
            return f"{problem} ({cause_of(error)})"
        shapes = [
            {(name, w.shape) for name, w in each.items()} for each in (given, weights_of(self.reference))
        ]
        odd = sorted({name for name, _ in shapes[0] ^ shapes[1]})
        return f"{problem}: {', '.join(odd[:8])}{' and more' * (len(odd) > 8)}" if odd else None

    def _survey(self) -> bool:
        """Survey both sides, at most once in a step. Returns whether both were recognised as transformer blocks."""
        cache, call = self._cache, self._call
        if cache.is_current:
            return cache.refusal is None
        cache.is_current, cache.refusal = True, None
        longest = Footprint(call, torch.float32, self._settings.memory_budget).tokens
        buffers = {} if self.has_found_mapping else shared_buffers(self.live, self.reference, torch.float32)
        sides = [
            (self.live, self.arrange["live"], {}, call, call.device),
            (self.reference, self.arrange["reference"], buffers, call, self._settings.device or call.device),
        ]
        surveys = []
        for side, place in zip(sides, self.places, strict=True):
            try:
                with rng.forked(side[-1]):
                    surveys.append(survey(BlackBox(*side, longest), self.live.training))
            except (Unrecognised, *REFUSALS) as error:
                reason = error if isinstance(error, Unrecognised) else f"it raises {cause_of(error)}"
                cache.refusal = f"{place}, {reason}"
                return False
        cache.surveys = surveys[0], surveys[1]
        return True

    def _sides(self) -> list[Side]:
        assert self._cache.surveys is not None
        are_te = map(is_te_layer, (self.live, self.reference))
        return [Side(*each) for each in zip(self._cache.surveys, self.places, are_te, strict=True)]

    def _misplaced(self) -> list[str]:
        """The slots, such as `query`, that the user's mapping or the names fill differently than the surveys would."""
        assert self._cache.surveys is not None
        ours, theirs = (each.layout for each in self._cache.surveys)
        if not ours.fits(theirs):
            return []
        weights = {name: torch.randn(shape, device=self._call.device) for name, shape in ours.shapes.items()}
        mapped = self.map_weights(weights)
        return [
            slot
            for slot in ours.slots
            if not torch.equal(ours.read(weights, slot), theirs.read(mapped, slot))
        ]
