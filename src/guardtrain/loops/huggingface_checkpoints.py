"""The checkpoints of Hugging Face's `Trainer`: the guards' state in each, going back to one, and saving a halt."""

import shutil
from pathlib import Path
from typing import Any

import torch

from guardtrain.compat import huggingface
from guardtrain.core.loop import Loop
from guardtrain.core.optimizers import loading_state_only
from guardtrain.files import atomic
from guardtrain.loops.session import GuardList, Session
from guardtrain.numerics import shards

_STATE_FILE = "guardtrain.pt"


class TrainerCheckpoints:
    def __init__(self, trainer: Any, loop: Loop, guards: GuardList, session: Session) -> None:
        self._trainer, self._loop, self._list, self._session = trainer, loop, guards, session
        self._latest: tuple[int, Path] | None = None

    def resume(self, folder: Path) -> None:
        self._latest = self._loop.step(), folder
        if (folder / _STATE_FILE).exists():  # a checkpoint of an unguarded run has none
            self._list.load_state_dict(self._session, torch.load(folder / _STATE_FILE, weights_only=True))

    def on_save(self, *_: Any, **__: Any) -> None:
        self._add_own_state(self._checkpoint_folder())

    def _add_own_state(self, folder: Path) -> None:
        self._latest = self._loop.step(), folder
        if self._trainer.args.should_save and folder.is_dir():
            with (
                self._session.recorder.shield("Saving the guards' state"),
                atomic(folder / _STATE_FILE) as scratch,
            ):
                torch.save(self._list.state_dict(self._session), scratch)

    def _checkpoint_folder(self) -> Path:
        return Path(self._trainer.args.output_dir, f"checkpoint-{self._loop.step()}")

    def latest_step(self) -> int | None:
        exists = shards.gather(
            bool(
                self._loop.loads_checkpoints and self._latest and (self._latest[1] / "optimizer.pt").exists()
            )
        )
        return self._latest[0] if self._latest and all(exists) else None

    def restore_latest(self) -> None:
        assert self._latest is not None
        folder, (optimizer,) = self._latest[1], self._loop.optimizers()
        huggingface.load_weights(self._trainer, str(folder))
        with loading_state_only(optimizer):
            optimizer.load_state_dict(torch.load(folder / "optimizer.pt", "cpu", weights_only=True))

    def save_now(self) -> Path:
        """A later run's Trainer may overwrite or delete `checkpoint-N`, so a halt also gets a folder of its own."""
        usual, recorder = self._checkpoint_folder(), self._session.recorder
        free = recorder.destination.unused(recorder.folder.private(f"halted-step={self._loop.step()}"))
        own, is_taken = shards.gather((free / usual.name, usual.exists()))[0]
        # One that the Trainer has saved at this step was checked too, and may be newer than the state now.
        if self._latest and self._latest[0] == self._loop.step():
            if self._trainer.args.should_save:
                with recorder.shield("Copying the halt's checkpoint"), atomic(own) as scratch:
                    shutil.copytree(self._latest[1], scratch)
            return own if shards.gather(own.exists())[0] else self._latest[1]
        for folder in [own] if is_taken else [own, usual]:
            huggingface.save_checkpoint(self._trainer, folder.parent)
            self._add_own_state(folder)
        return own
