"""Saves a run as it goes, and resumes it from the newest sound checkpoint."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from guardtrain.compat.lightning import fast_forward
from guardtrain.engine.health import Health
from guardtrain.errors import InputError
from guardtrain.numerics import shards
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.training import checkpoint_io
from guardtrain.training.checkpoint_files import (
    find_sound,
    folder_for,
    list_checkpoints,
    newest_sound,
    read_manifest,
)
from guardtrain.training.config import RunConfig
from guardtrain.training.defaults import changes_since
from guardtrain.training.loader import Loader
from guardtrain.training.module import TrainingModule


class Checkpointer(Callback):
    """Saves every `checkpoint.every_n_steps` steps and at the end, and resumes as the fit starts.

    It saves as a step begins, because the step before is then validated and logged. So it must be the first
    callback, ahead of any that changes the state for the new step.

    Beside the newest `keep` checkpoints, it keeps the last one that was measured healthy. A model can get worse
    and stay finite, and then all the newest are worthless.
    """

    def __init__(
        self, config: RunConfig, loader: Loader, secure_state: Callable[[], object], health: Health
    ) -> None:
        """`secure_state` has the guards check the state, and roll it back if it is bad."""
        self._config, self._loader, self._secure_state = config, loader, secure_state
        self.error: str | None = None
        """Why the latest save failed, if it did."""
        self._folder = RunFolder(config.output_dir)
        self._latest: tuple[int, Path] | None = None
        self._tried = 0
        self._health = health
        self._healthy: int | None = None
        self.resumed_from_step: int | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, TrainingModule)
        self._trainer, self._schedule = trainer, pl_module.schedule
        source, problem = None, None
        if trainer.is_global_zero:
            try:
                source = self._choose_source()
            except InputError as error:
                problem = error
        source, problem = shards.gather((source, problem))[0]
        if problem:
            raise problem
        if source:
            self._resume(source)
        if trainer.is_global_zero:
            self._folder.write_config(self._config.model_dump(mode="json"), trainer.global_step)

    def _choose_source(self) -> Path | None:
        root = self._folder.checkpoints
        for abandoned in root.glob(".*.partial"):
            shutil.rmtree(abandoned)

        def set_aside(folder: Path, problem: str) -> None:
            kept = folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))
            say(f"The checkpoint {folder.name} is damaged: {problem}. It is kept as {kept}, and not used.")

        given = self._config.checkpoint.resume_from
        source = newest_sound(root, set_aside) or (find_sound(Path(given)) if given else None)
        if source is None:
            return None
        manifest = read_manifest(source)
        for key, value in self._config.model.architecture().items():
            if manifest["architecture"][key] != value:
                raise InputError(
                    f"model.{key} is {value}, and {source} was saved with {manifest['architecture'][key]}. "
                    "Keep the model's shape to resume, or choose another output_dir."
                )
        step, changed = manifest["step"], changes_since(manifest["config"], self._config)
        with_changes = f", with {', '.join(changed.values())}" if changed else ""
        if step > self._config.trainer.last_step and (changed or source.parent != root):
            raise InputError(
                f"{source} already has {step} steps, so nothing would be trained{with_changes}. "
                "Raise trainer.max_steps to go on, or start afresh in another output_dir."
            )
        say(f"Resuming from step {step}{with_changes}.")
        return source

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
    def healthy_checkpoint(self) -> str | None:
        """The name, under `checkpoints/`, of the last checkpoint that was measured healthy."""
        folder = list_checkpoints(self._folder.checkpoints).get(self._healthy or -1)
        return folder.name if folder else None

    def _note_health(self, measured_at: int | None) -> None:
        is_well = (
            measured_at is not None and self._health.well_at == measured_at and not self._health.ailments
        )
        if is_well and self._healthy != self.latest_step():
            self._healthy = self.latest_step()
            with suppress(OSError):  # the next save tries again, and says so if it fails
                self._delete_old()

    def _delete_old(self) -> None:
        if self._trainer.is_global_zero:
            saved = list(list_checkpoints(self._folder.checkpoints).items())
            for step, old in saved[: -self._config.checkpoint.keep]:
                if step != self._healthy:
                    shutil.rmtree(old.rename(old.with_name(f".{old.name}.old.partial")))

    def state_dict(self) -> dict[str, Any]:
        return {} if self._healthy is None else {"healthy": self._healthy}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._healthy = state_dict["healthy"]

    def _save_and_go_on(self) -> None:
        """Save this step once. A failed save is reported, and does not end the run."""
        if self._tried == self._trainer.global_step:
            return
        self._tried = self._trainer.global_step
        self._secure_state()
        try:
            self.save_now()
        except OSError as error:
            self.error = str(error)
            if self._trainer.is_global_zero:
                say(
                    f"The checkpoint of step {self._tried} could not be saved ({error}). The earlier ones are kept."
                )

    def save_now(self) -> Path:
        trainer, config, root = self._trainer, self._config, self._folder.checkpoints
        step = trainer.global_step
        states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}  # type: ignore[attr-defined]
        manifest = {
            "step": step,
            "cursor": self._loader.cursor + (step - (self.resumed_from_step or 0)) * config.data.batch_size,
            "architecture": config.model.architecture(),
            "config": config.model_dump(mode="json"),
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
