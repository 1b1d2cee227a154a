"""The typed config of a run. `conf/config.yaml` has the defaults and says what each key does."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from guardtrain.errors import InputError, choices
from guardtrain.trainer.data_config import DataConfig
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.settings import Section

Spec = dict[str, Any]
"""Keyword arguments, with the import path of what takes them under `_target_`."""


class TrainerConfig(Section):
    key = "trainer"
    max_steps: PositiveInt
    stop_after_step: NonNegativeInt | None
    accelerator: Literal["auto", "cpu", "cuda", "gpu"]
    devices: PositiveInt
    num_nodes: PositiveInt
    strategy: Literal["fsdp", "ddp", "single"]
    replicas: PositiveInt
    precision: Literal["bf16", "fp32"]
    accumulate_grad_batches: PositiveInt
    gradient_clip_val: PositiveFloat | None
    val_every_n_steps: PositiveInt
    val_batches: PositiveInt
    log_every_n_steps: PositiveInt
    timeout_minutes: PositiveFloat
    reduce_gradients: Literal["auto", "step", "micro_batch"]
    deterministic: bool
    check_memory: bool

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def last_step(self) -> int:
        last = self.max_steps - 1
        return last if self.stop_after_step is None else min(last, self.stop_after_step)


class ScheduleConfig(Section):
    """With a `_target_`, the keys that are not fields are that scheduler's arguments."""

    key = "schedule"
    model_config = ConfigDict(extra="allow")
    shape: Literal["cosine", "linear", "wsd", "constant"]
    warmup_fraction: Annotated[float, Field(ge=0, le=1)]
    decay_fraction: Annotated[float, Field(ge=0, le=1)]
    final_lr_fraction: NonNegativeFloat

    @property
    def scheduler(self) -> Spec:
        return self.model_extra or {}

    @model_validator(mode="after")
    def _check_scheduler(self) -> Self:
        if not self.scheduler.get("_target_", True):
            raise ValueError(
                "schedule=torch needs a scheduler, as in schedule._target_=torch.optim.lr_scheduler.StepLR."
            )
        if self.scheduler and "_target_" not in self.scheduler:
            key = min(self.scheduler)
            raise ValueError(f"schedule.{key} is not a setting. {choices(key, type(self).model_fields)}")
        if self.scheduler and self.shape != "constant":
            raise ValueError(
                f"schedule._target_ cannot go with the {self.shape} schedule. Add schedule=torch."
            )
        if self.shape == "wsd" and self.warmup_fraction + self.decay_fraction > 1:
            raise ValueError(
                "schedule.warmup_fraction and schedule.decay_fraction add up to over 1. Lower one."
            )
        return self


class CompileConfig(Section):
    key = "compile"
    blocks: bool
    head: bool
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
    backend: str | Spec

    @property
    def asks_for_cuda_graphs(self) -> bool:
        return (self.blocks or self.head) and self.mode in ("reduce-overhead", "max-autotune")


class CheckpointConfig(Section):
    key = "checkpoint"
    every_n_steps: NonNegativeInt | None
    keep: PositiveInt
    resume_from: str | None


class GuardsConfig(Section):
    """Each guard's own class checks its options."""

    enabled: bool
    recovery: Spec
    blowup: Spec
    spike: Spec
    regression: Spec
    diagnosis: Spec
    validation: Spec
    drift: Spec
    setup: Spec
    remedies: Spec
    probe: Spec
    extra: list[Spec]


_Text = Annotated[str, Field(coerce_numbers_to_str=True)]


class WandbConfig(Section):
    key = "wandb"
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None
    group: str | None
    name: _Text | None
    tags: tuple[_Text, ...]
    excerpts: bool


class RunConfig(Section):
    name: str
    seed: NonNegativeInt
    output_dir: str
    model: ModelConfig
    data: DataConfig
    trainer: TrainerConfig
    optimizer: Spec
    schedule: ScheduleConfig
    compile: CompileConfig
    checkpoint: CheckpointConfig
    guards: GuardsConfig
    faults: list[Spec]
    callbacks: list[Spec]
    wandb: WandbConfig

    @property
    def micro_batch_size(self) -> int:
        return self.data.batch_size // (self.trainer.world_size * self.trainer.accumulate_grad_batches)

    @property
    def tokenizer(self) -> str:
        return self.data.tokenizer or self.model.pretrained or "bytes"

    def probed(self, device_type: str) -> list[str]:
        """The modules that the probe compares: those whose reference is not the very code that trains."""
        probe = self.guards.probe
        if not (self.guards.enabled and probe.get("enabled")):
            return []
        reference, is_elsewhere = probe.get("reference"), probe.get("device") not in (None, device_type)
        if reference != "native" or self.model.backend == "te" or self.compile.blocks or is_elsewhere:
            return ["blocks.*"] if self.model.own_key == "module" else ["blocks.*", "head"]
        return ["head"] if self.compile.head else []

    @field_validator("optimizer")
    @classmethod
    def _read_quoted_numbers(cls, spec: Spec) -> Spec:
        """Pydantic does this for the typed sections."""
        is_number = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?").fullmatch
        return {key: float(v) if isinstance(v, str) and is_number(v) else v for key, v in spec.items()}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        trainer = self.trainer
        parts = trainer.world_size * trainer.accumulate_grad_batches
        if self.data.batch_size % parts:
            raise ValueError(
                f"data.batch_size={self.data.batch_size} does not split over {trainer.world_size} ranks and "
                f"{trainer.accumulate_grad_batches} accumulated batches. Make it a multiple of {parts}."
            )
        if trainer.strategy == "single" and trainer.world_size > 1:
            raise ValueError("trainer.strategy=single needs trainer.devices=1. For more, choose fsdp or ddp.")
        if trainer.world_size % trainer.replicas:
            raise ValueError(
                f"trainer.replicas={trainer.replicas} must divide the {trainer.world_size} ranks."
            )
        if self.compile.head and self.model.own_key == "module":
            raise ValueError("compile.head has no effect on model.module. Set compile.head=false.")
        if self.compile.blocks and self.model.backend == "te":
            raise ValueError("compile.blocks needs model.backend=native: TE blocks are fused already.")
        if self.model.fp8 and self.micro_batch_size * self.data.seq_len % 16:
            raise ValueError("FP8 needs a multiple of 16 tokens in a micro-batch. Change data.seq_len.")
        return self


def parse(values: dict[str, Any]) -> RunConfig:
    try:
        return RunConfig.model_validate(_spelled(values))
    except ValidationError as error:
        raise explain(error, "", values) from None


def _spelled(value: Any) -> Any:
    """Hydra reads `nan` and `inf` as floats, which JSON cannot carry. As words they survive."""
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelled(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def explain(error: ValidationError, prefix: str, known: dict[str, Any]) -> InputError:
    """The first problem, in terms of config keys. `known` is the config or the options that were checked."""
    problem = error.errors()[0]
    path, section = [], known
    for part in problem["loc"]:  # it goes on into the members of a union, which are not keys
        if not isinstance(section, dict) or (part not in section and problem["type"] != "missing"):
            break
        path.append(str(part))
        siblings, section = section, section.get(str(part))  # type: ignore[assignment]
    key = prefix + ".".join(path)
    if problem["type"] == "value_error":
        return InputError(str(problem["ctx"]["error"]))
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return InputError(f"{key} is not a setting. {choices(path[-1], siblings.keys() - {path[-1]})}")
    if problem["type"] == "missing":
        return InputError(f"{key} must be set.")
    return InputError(f"{key}={problem['input']} is not valid. {problem['msg'].replace('Input', 'It', 1)}.")
