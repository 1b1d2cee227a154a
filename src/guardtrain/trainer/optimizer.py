"""Builds the optimizer: which weights get which settings, and Muon beside AdamW."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeFloat
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.errors import InputError, choices
from guardtrain.trainer.config import Spec
from guardtrain.trainer.models.weights import canonical
from guardtrain.trainer.objects import construct, instantiate

_INHERITED = ("lr", "weight_decay")
"""What `optimizer.matrices` takes from `optimizer`, unless it has its own."""


class Rule(BaseModel):
    """An entry of `optimizer.groups`. Its other keys are the optimizer's arguments for the weights that match."""

    model_config = ConfigDict(extra="allow")
    match: str | list[str]
    lr_scale: NonNegativeFloat = 1.0

    @property
    def arguments(self) -> Spec:
        return self.model_extra or {}

    @property
    def patterns(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match


class _Kind(NamedTuple):
    """Weights of one kind make a parameter group."""

    is_block_matrix: bool
    rules: tuple[str, ...]
    is_vector: bool


class Combined(Optimizer):
    """Several optimizers as one, since Lightning steps only one. It holds the groups and the state of all."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = list(parts)
        self._share()

    def _share(self) -> None:
        groups = iter(self.param_groups)
        for part in self.parts:
            part.state, part.param_groups = self.state, [next(groups) for _ in part.param_groups]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._share()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]


def build_optimizer(spec: Spec, model: nn.Module, blocks: Iterable[nn.Module]) -> Optimizer:
    """Build the optimizer of the config's `optimizer` section.

    Vectors get no weight decay, and `groups` gives other settings to the weights that match. With `matrices`,
    the matrices of `blocks` get an optimizer of their own, such as Muon.
    """
    spec = dict(spec)
    matrices, rules = spec.pop("matrices", None), _read_rules(spec.pop("groups", None) or {})
    if spec.get("fused") and any(weight.is_complex() for weight in model.parameters()):
        raise InputError(
            "The model has complex weights, which a fused optimizer cannot update. Set optimizer.fused=false."
        )
    kinds = _sort_weights(model, rules, _matrices_of(blocks) if matrices else set())
    specs = {False: ("optimizer", spec)}
    if matrices:
        specs[True] = "optimizer.matrices", {key: spec[key] for key in _INHERITED if key in spec} | matrices
    parts = []
    for is_block_matrix, (key, options) in specs.items():
        groups = [
            {"params": weights} | _settings(kind, rules, key, options, weights[0])
            for kind, weights in kinds.items()
            if kind.is_block_matrix == is_block_matrix
        ]
        parts.append(_instantiate(key, options, groups))
    for name, rule in rules.items():
        takers = {kind.is_block_matrix for kind in kinds if name in kind.rules}
        known = {"lr_scale", *(setting for taker in takers for setting in parts[taker].defaults)}
        for key in sorted(rule.arguments.keys() - known):
            raise InputError(
                f"optimizer.groups.{name}.{key} is no setting of those weights' optimizer. {choices(key, known)}"
            )
    return Combined(parts) if matrices else parts[0]


def _settings(kind: _Kind, rules: dict[str, Rule], key: str, spec: Spec, weight: Tensor) -> Spec:
    """The settings in which one parameter group differs from its optimizer's defaults."""
    settings = {"weight_decay": 0.0} if kind.is_vector and "weight_decay" in spec else {}
    if not kind.rules:
        return settings
    defaults = _instantiate(key, spec, [{"params": [weight]}]).defaults
    for name in kind.rules:
        # A rule may match weights of Muon and of AdamW, which each take their own arguments.
        settings |= {key: value for key, value in rules[name].arguments.items() if key in defaults}
        # Optimizers check their arguments, but not the same values in a group.
        _instantiate(f"optimizer.groups.{name}", spec | settings, [{"params": [weight]}])
    if (scale := math.prod(rules[name].lr_scale for name in kind.rules)) != 1:
        settings["lr"] = scale * (defaults | settings)["lr"]
    return _with_tuples(settings)


def _read_rules(groups: Any) -> dict[str, Rule]:
    if not isinstance(groups, dict) or not all(isinstance(rule, dict) for rule in groups.values()):
        raise InputError(
            "optimizer.groups takes groups by name. Write one as '++optimizer.groups.slow={match:embed,lr:1e-4}'."
        )
    return {name: construct(f"optimizer.groups.{name}", Rule, **rule) for name, rule in groups.items()}


def _matrices_of(blocks: Iterable[nn.Module]) -> set[Tensor]:
    """The two-dimensional weights of the blocks. An embedding table is no linear map, so it is left out."""
    layers = (layer for block in blocks for layer in block.modules() if not isinstance(layer, nn.Embedding))
    found: set[Tensor] = {w for layer in layers for w in layer.parameters(recurse=False) if w.ndim == 2}
    if not found:
        raise InputError(
            "optimizer.matrices is for the matrices of a model's blocks, and this model has none. "
            "Keep its blocks in an nn.ModuleList, or use optimizer=adamw."
        )
    return found


def _sort_weights(
    model: nn.Module, rules: dict[str, Rule], matrices: set[Tensor]
) -> dict[_Kind, list[Tensor]]:
    names: dict[Tensor, list[str]] = defaultdict(list)  # a tied weight has two
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(canonical(name))
    every = [name for aliases in names.values() for name in aliases]
    for rule_name, rule in rules.items():
        for pattern in rule.patterns:
            if not _matches([pattern], every):
                raise InputError(
                    f"optimizer.groups.{rule_name}.match={pattern} matches no weight. {choices(pattern, every[:24])}"
                )
    kinds = defaultdict(list)
    for weight, aliases in names.items():
        matching = tuple(name for name, rule in rules.items() if _matches(rule.patterns, aliases))
        kinds[_Kind(weight in matrices, matching, weight.ndim <= 1)].append(weight)
    return dict(sorted(kinds.items()))


def _matches(patterns: list[str], names: list[str]) -> bool:
    """A pattern names a weight, or a module that holds it."""
    return any(
        fnmatchcase(name, pattern + tail) for name in names for pattern in patterns for tail in ("", ".*")
    )


def _instantiate(key: str, spec: Spec, weights: list[Any]) -> Optimizer:
    try:
        return instantiate(key, _with_tuples(spec), weights)
    except InputError as error:
        if spec.get("_target_") == "torch.optim.Muon" and key == "optimizer":
            raise InputError(
                f"{error}. Use optimizer=muon, which gives the other weights to AdamW."
            ) from None
        raise


def _with_tuples(spec: Spec) -> Spec:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in spec.items()}
