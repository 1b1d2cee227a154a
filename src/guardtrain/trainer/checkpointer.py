"""Saves a run as it goes, and resumes it from the newest sound checkpoint."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from guardtrain.compat.lightning import fast_forward
from guardtrain.core.health import DIVERGENCE, Health, topic_of
from guardtrain.errors import InputError
from guardtrain.numerics import shards
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Record
from guardtrain.trainer import checkpoint_io
from guardtrain.trainer.checkpoint_files import (
    damage,
    delete,
    find_sound,
    folder_for,
    list_checkpoints,
    newest_sound,
    read_manifest,
)
from guardtrain.trainer.defaults import LENGTH, changes_since
from guardtrain.trainer.job import Job
from guardtrain.trainer.loader import Loader
from guardtrain.trainer.module import TrainingModule


def _tell(text: str) -> None:
    if shards.rank() == 0:
        say(text)


def _damage(folder: Path) -> str | None:
    """All ranks call this together, and each reads its share of the files."""
    return next(filter(None, shards.gather(damage(folder, shards.rank(), shards.world_size()))), None)


class Checkpointer(Callback):
    """Saves every `checkpoint.every_n_steps` steps and at the end, and resumes as the fit starts.

    It saves as a step begins, because the step before is then validated and logged. So it must be the first
    callback, ahead of any that changes the state for the new step.

    Beside the newest `keep` checkpoints, it keeps the last one that was measured healthy. A model can get worse
    and stay finite, and then all the newest are worthless.
    """

    def __init__(self, job: Job, loader: Loader, check_state: Callable[[], object], health: Health) -> None:
        """`check_state` has the guards check the state, and roll it back if it is bad."""
        self._job, self._config, self._loader, self._check_state = job, job.config, loader, check_state
        self.error: str | None = None
        """Why the latest save failed, if it did."""
        self._folder = RunFolder(job.config.output_dir)
        self._latest: tuple[int, Path] | None = None
        self._tried = 0
        self._health = health
        self._well: list[int] = []
        """The steps of the checkpoints that were measured well, with nothing open."""
        self.resumed_from_step: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, TrainingModule)
        # A refusal waits for `on_fit_start`, since Lightning cannot clean up while the model has no weights.
        self._source: Path | InputError | None
        try:
            if source := self._choose_source():
                self._announce_or_refuse(source)
            self._source = source
        except InputError as refusal:
            self._source = refusal
        pl_module.needs_first_values = self._source is None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, TrainingModule)
        self._trainer, self._schedule = trainer, pl_module.schedule
        if isinstance(self._source, InputError):
            raise self._source
        if self._source:
            self._resume(self._source)
        if trainer.is_global_zero:
            self._folder.write_config(self._job.stored, trainer.global_step)

    def _choose_source(self) -> Path | None:
        """The run's own newest checkpoint, or else that of `resume_from`. All ranks call this together."""
        root, is_first = self._folder.checkpoints, shards.rank() == 0
        for abandoned in root.glob(".*.partial") if is_first else ():
            delete(abandoned)

        def set_aside(folder: Path, problem: str) -> None:
            if is_first:
                kept = folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))
                say(
                    f"The checkpoint {folder.name} is damaged: {problem}. It is kept as {kept}, and not used."
                )

        own = newest_sound(shards.gather(list(list_checkpoints(root).values()))[0], set_aside, _damage)
        if (given := self._config.checkpoint.resume_from) is None:
            return own
        wanted = Path(given).expanduser()
        if own is None:
            return find_sound(wanted, _damage, _tell)
        # The same command again, as after a requeue, has obeyed `resume_from` already.
        # A variable such as a job's scratch folder may have another value then.
        changed = self._changes_since(read_manifest(own)).keys() - LENGTH
        is_same_job = "checkpoint.resume_from" not in changed and changed <= self._job.marks().keys()
        if not is_same_job and wanted.resolve() not in (own.resolve(), self._folder.path.resolve()):
            raise InputError(
                f"checkpoint.resume_from names {given}, and {self._folder.path} has checkpoints of its own. To start "
                f"from there, choose a new output_dir. To go on from {own.name}, set checkpoint.resume_from=null."
            )
        return own

    def _changes_since(self, manifest: Record) -> dict[str, str]:
        job = self._job
        changed = changes_since(manifest["config"], job.config, job.stored)
        for key, mark in job.marks().items():
            if manifest.get("marks", {}).get(key, mark) != mark:
                changed.setdefault(key, f"another value of {key}")
        is_same_data = manifest.get("data_sha256", job.data_sha256) == job.data_sha256
        return changed if is_same_data else changed | {"data": "data whose tokens have changed"}

    def _announce_or_refuse(self, source: Path) -> None:
        manifest = read_manifest(source)
        changed = self._changes_since(manifest)
        for key, value in self._config.model.architecture().items():
            if (saved := manifest["architecture"].get(key)) != value:
                raise InputError(
                    f"model.{key} is {value}, and {source} was saved with {saved}. "
                    "Keep the model's shape to resume, or choose another output_dir."
                )
        step, with_changes = manifest["step"], f", with {', '.join(changed.values())}" if changed else ""
        if step <= self._config.trainer.last_step:
            _tell(f"Resuming from step {step}{with_changes}.")
        elif changed or source.parent != self._folder.checkpoints:
            raise InputError(
                f"{source} already has {step} steps, so nothing would be trained{with_changes}. "
                "Raise trainer.max_steps to go on, or start afresh in another output_dir."
            )
        else:
            _tell(f"{source} already has {step} steps, so nothing is trained. These are its earlier results.")

    def _resume(self, source: Path) -> None:
        trainer, manifest = self._trainer, read_manifest(source)
        self._latest = (manifest["step"], source)
        self.restore_latest()
        fast_forward(trainer, manifest["step"])
        self._tried = self.resumed_from_step = manifest["step"]
        self._loader.cursor = manifest["cursor"]
        self._schedule.losses = {step: float(loss) for step, loss in manifest.get("schedule_losses", [])}
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if state := manifest["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        guards = self._config.guards
        if (
            guards.enabled
            and guards.probe.get("enabled")
            and not self._config.probed(trainer.strategy.root_device.type)
        ):
            # It trains on the reference itself now.
            self._health.close_if(lambda key: topic_of(key) == DIVERGENCE)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        every = self._config.checkpoint.every_n_steps
        if every and trainer.global_step % every == 0:
            self._save_and_go_on()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """The step that follows a save has measured the loss of the saved weights."""
        self._note_health(self.latest_step())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_and_go_on()
        if self.latest_step() == trainer.global_step:  # no step follows, so go by the last one and validation
            self._note_health(trainer.global_step - 1)

    @property
    def _healthy(self) -> int | None:
        """A finding may reach back to before a checkpoint that seemed well."""
        return max(filter(self._health.was_well_before, self._well), default=None)

    @property
    def healthy_checkpoint(self) -> str | None:
        """The name, under `checkpoints/`, of the last checkpoint that was measured healthy."""
        folder = list_checkpoints(self._folder.checkpoints).get(self._healthy or -1)
        return folder.name if folder else None

    def note_halt(self) -> None:
        """A halt saves only state that it has measured. That is healthy if the run was until then."""
        health, step = self._health, self._trainer.global_step
        if self.latest_step() == step and health.well_at is not None and not health.findings:
            self._well.append(step)

    def _note_health(self, measured_at: int | None) -> None:
        step = self.latest_step()
        if step is None or step in self._well:
            return
        if self._health.well_at == measured_at and not self._health.findings:
            self._well = [*self._well[-self._config.checkpoint.keep :], step]
            with suppress(OSError):  # the next save tries again, and says so if it fails
                self._delete_old()

    def _delete_old(self) -> None:
        if self._trainer.is_global_zero:
            saved = list(list_checkpoints(self._folder.checkpoints).items())
            for step, old in saved[: -self._config.checkpoint.keep]:
                if step != self._healthy:
                    delete(old)

    def state_dict(self) -> dict[str, Any]:
        return {"healthy": self._healthy, "well": self._well} if self._well else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._well = list(state_dict.get("well", [state_dict["healthy"]]))

    def _save_and_go_on(self) -> None:
        """Save this step once. The first of several failed saves is reported, and none ends the run."""
        if self._tried == self._trainer.global_step:
            return
        self._tried = self._trainer.global_step
        self._check_state()
        try:
            self.save_now()
        except OSError as error:
            # The error at the end of the run tells of its last save.
            if self.error is None and self._tried <= self._config.trainer.last_step:
                _tell(
                    f"The checkpoint of step {self._tried} could not be saved ({error}). The earlier ones are kept."
                )
            self.error = str(error)

    def save_now(self) -> Path:
        trainer, config, root = self._trainer, self._config, self._folder.checkpoints
        step = trainer.global_step
        states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}  # type: ignore[attr-defined]
        manifest = {
            "step": step,
            "cursor": self._loader.cursor + (step - (self.resumed_from_step or 0)) * config.data.batch_size,
            "architecture": config.model.architecture(),
            "config": self._job.stored,
            "marks": self._job.marks(),
            "data_sha256": self._job.data_sha256,
            "schedule_losses": [(at, repr(loss)) for at, loss in self._schedule.losses.items()],  # NaN too
            "callbacks": {key: state for key, state in states.items() if state},
        }
        folder = folder_for(root, step)
        checkpoint_io.save(folder, trainer.lightning_module, trainer.optimizers[0], manifest)
        self._latest, self.error = (step, folder), None
        self._delete_old()
        return folder

    def latest_step(self) -> int | None:
        return self._latest[0] if self._latest else None

    def restore_latest(self) -> None:
        assert self._latest is not None
        folder, trainer = self._latest[1], self._trainer
        checkpoint_io.load(folder, trainer.lightning_module, trainer.optimizers[0], read_manifest(folder))
