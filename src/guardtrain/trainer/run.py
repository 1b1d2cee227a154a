"""One rank's part in a training run."""

import logging
import statistics
import warnings
from collections.abc import Sequence

from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from guardtrain import Diagnosis, GuardHalt, Recovery
from guardtrain.loops.lightning import Supervisor
from guardtrain.numerics import shards
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder, tally
from guardtrain.records.journal import Record
from guardtrain.signals import receiving_requeue
from guardtrain.trainer import device, guarding, parallel
from guardtrain.trainer.checkpointer import Checkpointer
from guardtrain.trainer.clipping import MeasuredClipping
from guardtrain.trainer.config import RunConfig
from guardtrain.trainer.documents import DocumentFinder
from guardtrain.trainer.job import Job
from guardtrain.trainer.loader import loaders_for
from guardtrain.trainer.memory import describe, plan_memory
from guardtrain.trainer.models import weights
from guardtrain.trainer.models.sizes import Weights
from guardtrain.trainer.models.te_loading import load_te
from guardtrain.trainer.own_code import build_module
from guardtrain.trainer.pacing import ProgressView, Stopper
from guardtrain.trainer.tracking import finish_wandb, start_wandb


def quieten() -> None:
    """Silence the libraries' advice, none of which a user of the trainer can act on."""
    warnings.formatwarning = lambda message, *_: f"{message}\n"
    warnings.filterwarnings("ignore", module="(torch|lightning|transformer_engine|pydantic|wandb)")
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.raiseExceptions = False  # on a full disk, each line of W&B's own log would print a traceback


def train(job: Job, environment: ClusterEnvironment | None = None) -> Record:
    """Train, and return the summary. Without `environment`, Lightning detects torchrun or SLURM."""
    stopper = Stopper(job.config)
    with receiving_requeue(stopper.receive):
        return _train(job, environment or _slurm_environment(), stopper)


def _slurm_environment() -> SLURMEnvironment | None:
    """Lightning's own choice, but without its handler for the requeue signal."""
    is_slurm = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    return SLURMEnvironment(auto_requeue=False) if is_slurm else None


def _train(job: Job, environment: ClusterEnvironment | None, stopper: Stopper) -> Record:
    config, settings = job.config, job.config.trainer
    device_type = device.prepare(settings)
    memory = plan_memory(config, device.room(settings))
    kernels = load_te(device_type) if config.model.backend == "te" else "torch"
    loader, validation = loaders_for(job)
    module, supervisor = build_module(config), Supervisor()
    if config.model.own_key:  # its size is known only now
        memory = plan_memory(config, memory.room, Weights.measured(module, module.named_blocks().values()))
    module.reduces_once = memory.reduces_once
    recorder, progress = supervisor.recorder, ProgressView(config)
    checkpointer = Checkpointer(job, loader, supervisor.check_state, recorder.health)
    callbacks = [
        *guarding.planted(config),
        *guarding.guards(config, device_type, module),
        DocumentFinder(job, loader, module.token_losses),
        stopper,
        progress,
        MeasuredClipping(),
    ]
    for callback in callbacks:
        if isinstance(callback, Recovery):
            callback.spare_bytes = memory.room.spare(memory.device_bytes)
        elif isinstance(callback, Diagnosis):
            callback.config = guarding.bundled(job.stored)
    recorder.has_folder, recorder.conceal, recorder.shares_excerpts = True, job.conceal, config.wandb.excerpts
    recorder.tells_story = False
    facts = recorder.outcome = {
        "name": config.name,
        "seed": config.seed,
        "data_sha256": job.data_sha256,
        "backend": "own" if config.model.own_key else config.model.backend,
        "kernels": kernels,
        "device": device_type,
        "strategy": settings.strategy,
        "precision": settings.precision,
        "fp8": config.model.fp8,
        "deterministic": settings.deterministic,
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
    }
    logger = None
    if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
        say(_headline(facts, config), "bold")
        if line := describe(memory, config):
            say(line)
        logger = start_wandb(job)
    trainer = Trainer(
        accelerator=device_type,
        devices=settings.devices,
        num_nodes=settings.num_nodes,
        strategy=parallel.strategy_for(settings, may_leave_weights_unused=bool(config.model.own_key)),
        precision="32-true",  # the model casts for itself: bf16-mixed cannot clip under a fused optimizer
        max_steps=settings.max_steps,
        accumulate_grad_batches=settings.accumulate_grad_batches,
        gradient_clip_val=settings.gradient_clip_val,
        val_check_interval=settings.val_every_n_steps * settings.accumulate_grad_batches,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=1,
        log_every_n_steps=settings.log_every_n_steps,
        default_root_dir=config.output_dir,
        callbacks=[checkpointer, supervisor, *callbacks],
        logger=logger or False,
        plugins=environment,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )
    summary = facts | {"status": "crashed"}
    try:
        try:
            trainer.fit(module, loader, validation)
            status = "finished" if stopper.stopped_by is None else "interrupted"
        except GuardHalt:
            status = "halted"
            checkpointer.note_halt()
        shards.reshard(module)
        summary = facts | {
            "status": status,
            "signal": stopper.stopped_by and int(stopper.stopped_by),
            "world_size": trainer.world_size,
            "steps": trainer.global_step,
            "resumed_from_step": checkpointer.resumed_from_step,
            "healthy_checkpoint": checkpointer.healthy_checkpoint,
            # It takes minutes in a large model, and a run that was told to stop may have only seconds.
            "weights_sha256": None if status == "interrupted" else weights.sha256(module),
        }
        if status == "finished" and checkpointer.error:
            summary["status"] = "crashed"
            summary["error"] = (
                f"Its last weights could not be saved ({checkpointer.error}). "
                "Make room on the disk, and run it again with this output_dir to go on from the last checkpoint."
            )
        if trainer.is_global_zero:
            summary |= tally(recorder.events, summary) | _latest_metrics(recorder.latest, progress.speeds)
            RunFolder(config.output_dir).write_summary(summary)
    finally:
        if logger:
            finish_wandb(logger, recorder.summary_for_views(summary))
    return summary


def _headline(facts: Record, config: RunConfig) -> str:
    blocks = {"torch": "native blocks", "cuda": "TE blocks on NVIDIA's kernels"}.get(
        facts["kernels"], "TE blocks on the CPU reference kernels"
    )
    if own := config.model.own_key:
        kernels = blocks.removeprefix("TE blocks") if config.model.backend == "te" else ""
        blocks = f"{own} {getattr(config.model, own)['_target_']}{kernels}"
    precision = facts["precision"] + (" with FP8" if facts["fp8"] else "")
    return (
        f"{facts['name']}: {facts['parameters']:,} parameters, {blocks}, "
        f"{facts['strategy']} {precision} on {config.trainer.world_size} x {facts['device']}"
    )


def _latest_metrics(latest: Record, speeds: Sequence[float]) -> Record:
    by_source = {key.removeprefix("val/loss/"): latest[key] for key in latest if key.startswith("val/loss/")}
    return {
        "train_loss": latest.get("train/loss"),
        "val_loss": latest.get("val/loss"),
        "val_losses": by_source or None,
        "tokens_per_second": statistics.harmonic_mean(speeds)
        if speeds
        else latest.get("train/tokens_per_second"),
    }
