"""Works out the memory of one rank from the config alone, so that a size that cannot fit is refused at once.

Building the model to find out would take minutes, or the machine down. The sums leave out Python, the
libraries, an allocator's slack and short-lived tensors, because a run that would have fitted should not
be refused. `benchmarks/memory.py` sets them beside measured peaks.
"""

import re
from dataclasses import dataclass
from typing import Any

from guardtrain.errors import InputError
from guardtrain.hardware import pinned_bytes
from guardtrain.trainer.config import RunConfig, Spec
from guardtrain.trainer.models.sizes import Weights, slab_rows

_FP32, _TOKEN = 4, 8
_LARGE = 2e9
"""From this many bytes on, a run says what it needs."""
_ROOMY = 0.75
"""Memory is spent on speed only while the sums stay under this share of the device."""


@dataclass(frozen=True)
class Room:
    """The bytes that one rank can have."""

    host: int
    gpu: int | None = None
    """None for a run on the CPU, where the host holds everything."""

    def spare(self, device_bytes: int) -> int:
        """The host memory that training leaves."""
        return self.host if self.gpu else max(0, self.host - device_bytes)


@dataclass(frozen=True)
class Plan:
    """The memory that one rank needs, in bytes. As a string, it is the phrase that messages quote."""

    device: dict[str, int]
    """The most bytes that each part takes."""
    device_bytes: int
    """The most that they take at one time."""
    snapshots: int
    reduces_once: bool
    """Whether FSDP keeps whole gradients between micro-batches, to reduce them once a step."""
    room: Room
    weights: Weights

    @property
    def fits(self) -> bool:
        if self.room.gpu is None:
            return self.device_bytes + self.snapshots <= self.room.host
        return self.device_bytes <= self.room.gpu and self.snapshots <= self.room.host

    def __str__(self) -> str:
        on_gpu = self.room.gpu is not None
        parts = self.device if on_gpu else self.device | {"snapshots": self.snapshots}
        listed = ", ".join(f"{name} {_gb(size)}" for name, size in parts.items() if size >= 5e6)
        needed = self.device_bytes + (0 if on_gpu else self.snapshots)
        total = f"about {_gb(needed)} of {_gb(self.room.gpu or self.room.host)} GB"
        if not on_gpu:
            return f"{total} on the host ({listed})"
        snapshots = f"{_gb(self.snapshots)} of {_gb(self.room.host)} GB on the host (pinned snapshots)"
        return f"{total} on the GPU ({listed}), and {snapshots}"


def plan_memory(config: RunConfig, room: Room, weights: Weights | None = None) -> Plan:
    """Work out what one rank needs. Raises `InputError`, with the settings to change, if the run cannot fit.

    `weights` are the measured sizes of a model that the config does not describe.
    """
    weights = weights or Weights.expected(config.model)
    plan = _plan(config, room, weights)
    # On a GPU, a probe that runs out of memory says so and training goes on. On a CPU, the process is killed.
    needed = _plan(_changed(config, {"guards.probe.enabled": False}), room, weights) if room.gpu else plan
    if config.trainer.check_memory and not needed.fits:
        raise InputError(
            f"This run cannot fit: each rank needs {plan}. {_advice(config, room, weights)} "
            "To try it as it is, set trainer.check_memory=false."
        )
    return plan


def describe(plan: Plan, config: RunConfig) -> str | None:
    """The line that a run prints about its memory, or None for a small run that fits."""
    if not plan.fits:
        doubt = "The probe" if config.trainer.check_memory else "That"
        return f"Each rank needs {plan}. {doubt} will not fit. {_advice(config, plan.room, plan.weights)}"
    return f"Each rank needs {plan}." if plan.device_bytes + plan.snapshots >= _LARGE else None


def _plan(config: RunConfig, room: Room, weights: Weights) -> Plan:
    trainer = config.trainer
    defers = trainer.strategy == "fsdp" and trainer.accumulate_grad_batches > 1 and _shards(config) > 1
    if defers and trainer.reduce_gradients != "micro_batch":
        plan = _sum_up(config, room, weights, reduces_once=True)
        spare = room.gpu or room.host - plan.snapshots
        # The activations of a user's own code are unknown, so no room is known to be left.
        is_roomy = plan.device_bytes <= _ROOMY * spare and not config.model.own_key
        if trainer.reduce_gradients == "step" or is_roomy:
            return plan
    return _sum_up(config, room, weights, reduces_once=False)


def _sum_up(config: RunConfig, room: Room, weights: Weights, reduces_once: bool) -> Plan:
    model, trainer, on_gpu = config.model, config.trainer, room.gpu is not None
    item = 2 if trainer.precision == "bf16" else _FP32
    whole = weights.total
    shard = _FP32 * whole // _shards(config)
    if trainer.strategy == "fsdp":
        # The tables stay gathered for a whole pass, and a block while it runs.
        copies = (_FP32 if model.own_key else item) * (whole - weights.in_blocks + sum(weights.block))
        gradients = _FP32 * whole if reduces_once else shard
    else:
        are_cast = item < _FP32 and not model.activation_checkpointing
        copies, gradients = are_cast * item * whole, shard * (2 if trainer.strategy == "ddp" else 1)
    tokens = config.micro_batch_size * config.data.seq_len
    # The guards keep the batches of this step and the last.
    batches = _TOKEN * tokens * (1 + config.guards.enabled * 2 * trainer.accumulate_grad_batches)
    one_block = tokens * _block_activations(config, model.backend, item, on_gpu)
    # The logits, and fp32 copies of a slab of them. Those of a user's own loss are of all rows.
    rows = min(tokens, model.loss_chunk_tokens or tokens)
    slab = rows if model.own_key == "module" else min(rows, slab_rows(model.vocab_size, not on_gpu))
    logits = (rows * item + slab * 2 * _FP32) * model.vocab_size
    if model.activation_checkpointing:
        activations = model.n_layers * tokens * item * model.dim + max(one_block, logits)
    else:
        activations = model.n_layers * one_block + logits
    device = {
        "weights": shard + copies,
        "gradients": gradients,
        "optimizer": int(_optimizer_states(config, weights) * shard),
        "activations": batches + activations,
        "probe": _probe(config, weights.block, item, logits, on_gpu),
    }
    # In a step's first backward pass, gradients grow as activations are freed.
    peak = sum(device.values()) - (min(shard, activations) if trainer.accumulate_grad_batches == 1 else 0)
    return Plan(device, peak, _snapshots(config, room, weights, peak), reduces_once, room, weights)


def _shards(config: RunConfig) -> int:
    trainer = config.trainer
    return trainer.world_size // trainer.replicas if trainer.strategy == "fsdp" else 1


def _optimizer_states(config: RunConfig, weights: Weights) -> float:
    """The copies of each weight, on average. An optimizer that we do not know may well keep none."""

    def copies(spec: Spec) -> int:
        if re.match(r"torch\.optim\..*Adam", str(spec.get("_target_"))):
            return 2 + bool(spec.get("amsgrad"))
        return int(bool(spec.get("momentum")))

    if not isinstance(matrices := config.optimizer.get("matrices"), dict):
        return copies(config.optimizer)
    share = weights.in_blocks / max(weights.total, 1)
    return share * copies(matrices) + (1 - share) * copies(config.optimizer)


def _block_activations(config: RunConfig, backend: str, item: int, on_gpu: bool) -> int:
    """The bytes that a block keeps for backward, for each token."""
    model = config.model
    if model.own_key:
        return item * model.dim * (model.own_key == "block")
    attention = sum(model.qkv_sizes) + model.qkv_sizes[0]
    if backend == "te":
        kept = item * (4 * model.dim + attention + 3 * model.ffn_dim)
    else:  # its norms are in fp32, and on a CPU so is its attention
        kept = (
            2 * (_FP32 + item) * model.dim
            + (item if on_gpu else _FP32) * attention
            + item * 4 * model.ffn_dim
        )
    if on_gpu:  # TE fuses attention only in 16 bits. torch does in fp32 too, but not with grouped queries.
        keeps_scores = item > _FP32 or (
            item == _FP32 and (backend == "te" or model.n_kv_heads != model.n_heads)
        )
    else:
        keeps_scores = backend == "te" or model.attention_dropout > 0
    return kept + keeps_scores * (_FP32 + item) * model.n_heads * config.data.seq_len


def _probe(config: RunConfig, weights: list[int], item: int, logits: int, on_gpu: bool) -> int:
    """What probing the largest module adds: copies of its weights, and its passes."""
    model, options, modules = config.model, config.guards.probe, config.probed("cuda" if on_gpu else "cpu")
    if not modules or (on_gpu and options.get("device") == "cpu"):
        return 0

    budget = _gigabytes(options.get("memory_budget_gb"))

    def copies(weights: list[int], yardstick: int) -> int:
        """Weights and gradients in fp32 and for the yardstick, and what it takes to compare the largest."""
        return (8 + 2 * yardstick) * sum(weights) + yardstick * (
            max(weights) + min(max(weights), budget // 1000)
        )

    head = min(max(copies([model.vocab_size * model.dim], 8), logits), budget)  # it is probed in parts
    if "blocks.*" not in modules or not weights:
        return head
    tokens = config.micro_batch_size * config.data.seq_len
    low, high = (tokens * _block_activations(config, "native", size, on_gpu) for size in (item, 8))
    # A block's weights stay whole, and so does the input of the pass in the run's own precision.
    return max(head, copies(weights, 4) + low, min(copies(weights, 8) + high, budget))


def _snapshots(config: RunConfig, room: Room, weights: Weights, device_bytes: int) -> int:
    """The bytes of the snapshots that `Recovery` will keep: two, or as many as there is room for."""
    if not config.guards.enabled:
        return 0
    rounded = int if room.gpu is None else pinned_bytes
    shard = sum(count * rounded(_FP32 * size // _shards(config)) for size, count in weights.sizes.items())
    one = max(int(shard * (1 + _optimizer_states(config, weights))), 1)
    if (given := config.guards.recovery.get("snapshot_budget_gb")) is not None:
        return one * min(2, _gigabytes(given) // one)
    return one * min(2, min(room.host // 2, room.spare(device_bytes)) // one)


def _advice(config: RunConfig, room: Room, weights: Weights) -> str:
    """The mildest settings that make the run fit, found by trying them on the sums."""
    micro_batch, accumulate = config.micro_batch_size, config.trainer.accumulate_grad_batches
    splits = [n for n in range(2, min(micro_batch, 4096) + 1) if micro_batch % n == 0]
    # Each setting's values, from the mildest. Those that cost more come later.
    choices: dict[str, list[Any]] = {
        "guards.recovery.snapshot_budget_gb": [None],
        "trainer.reduce_gradients": ["auto"],
        "trainer.strategy": ["fsdp"],
        "model.loss_chunk_tokens": [min(config.model.loss_chunk_tokens or 2048, 2048)],
        "trainer.accumulate_grad_batches": [accumulate * n for n in splits] or [accumulate],
        "trainer.replicas": [1],
        "model.activation_checkpointing": [True],
        "guards.probe.enabled": [False],
    }

    if config.model.own_key == "module":
        del choices["model.loss_chunk_tokens"], choices["model.activation_checkpointing"]

    def fits(changes: dict[str, Any]) -> bool:
        return _plan(_changed(config, changes), room, weights).fits

    changes = {key: values[-1] for key, values in choices.items()}
    if fits(changes):
        for key, values in reversed(choices.items()):  # take back as much as will still fit
            others = {other: value for other, value in changes.items() if other != key}
            changes = next(filter(fits, [others, *({key: value} | others for value in values)]))
        words = (f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items())
        return f"It would fit with {' '.join(words)}."
    if fits(changes | {"data.batch_size": 0}):
        return "Lower data.batch_size or data.seq_len."
    return "Lower model.dim, model.ffn_dim, model.n_layers or model.vocab_size, or shard over more GPUs."


def _changed(config: Any, changes: dict[str, Any]) -> Any:
    """A copy, with the values of some dotted keys replaced and not validated."""
    for key, value in changes.items():
        first, _, rest = key.partition(".")
        is_dict = isinstance(config, dict)
        new = _changed(config[first] if is_dict else getattr(config, first), {rest: value}) if rest else value
        config = config | {first: new} if is_dict else config.model_copy(update={first: new})
    return config


def _gigabytes(option: Any) -> int:
    """In bytes. A guard's own class refuses an option that is no size, later and with a better message."""
    return int(option * 1e9) if isinstance(option, int | float) and option > 0 else 0


def _gb(size: int) -> str:
    if size >= 1e11:
        return f"{size / 1e9:,.0f}"
    return f"{size / 1e9:.3g}" if size >= 1e9 else f"{size / 1e9:.2f}"
