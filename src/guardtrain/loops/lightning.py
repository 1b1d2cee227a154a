"""The guards under Lightning's `Trainer`. The first guard puts one `Supervisor` among its callbacks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch.optim import Optimizer

from guardtrain.core.guard import Guard
from guardtrain.core.recorder import Recorder
from guardtrain.loops.lightning_logs import validation_metrics
from guardtrain.loops.lightning_loop import LightningLoop
from guardtrain.loops.session import Session


class Supervisor(Callback):
    """Carries the guards' shared state through checkpoints, and hands Lightning's hooks to the running fit."""

    def __init__(self, recorder: Recorder | None = None, guest_dir: str | None = None) -> None:
        """An application that keeps the run folder itself, as our trainer does, brings its own `recorder`."""
        self.session = Session(recorder or Recorder(is_guest=guest_dir is not None))
        self._guest_dir = guest_dir
        self.recorder = self.session.recorder
        self._fit: LightningLoop | None = None

    @staticmethod
    def join(trainer: Trainer, after: Callback) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, Supervisor) for callback in callbacks):
            callbacks.insert(callbacks.index(after) + 1, Supervisor())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, Guard) and trainer.global_step == 0:
                    callback.start_afresh()

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is None:
            self._fit = LightningLoop(trainer, self)
            self._fit.start(self.session, self._guest_dir)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.engine.passes.end_pass()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._fit:
            self._fit.before_update()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._fit:
            self._fit.end_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.check_state()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._fit:
            self._fit.validation_position = batch_idx, dataloader_idx

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            metrics = {}
            with self.recorder.shield("Reading the validation metrics"):
                metrics = {} if trainer.sanity_checking else validation_metrics(trainer)
            self._fit.engine.after_validation(metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check_state()

    def check_state(self) -> None:
        if self._fit:
            self._fit.engine.check_state()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit = None
        self.session.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._fit = None
        self.session.stop(exception)

    def state_dict(self) -> dict[str, Any]:
        return self.session.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.session.load_state_dict(state_dict)


@contextmanager
def as_guest(trainer: Any, guards: Sequence[Callback], output_dir: str) -> Iterator[None]:
    """For `guardtrain run`. A trainer that has guards of its own keeps them."""
    is_guarded = any(isinstance(each, Guard | Supervisor) for each in trainer.callbacks)
    ours = [] if is_guarded else [*guards, Supervisor(guest_dir=output_dir)]
    place = sum(not isinstance(each, Checkpoint) for each in trainer.callbacks)  # those come last
    trainer.callbacks[place:place] = ours
    try:
        yield
    finally:
        trainer.callbacks = [each for each in trainer.callbacks if not any(each is our for our in ours)]
