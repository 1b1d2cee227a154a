"""The progress bar, throughput, and ending the run: at its last step, or early on a signal."""

import signal
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import rich
from lightning.pytorch import LightningModule, Trainer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from guardtrain.core.measurement import Measurement
from guardtrain.hardware import peak_bytes, peak_flops
from guardtrain.loops.callbacks import Guard
from guardtrain.numerics import shards
from guardtrain.records.console import say
from guardtrain.signals import STOP_SIGNALS
from guardtrain.trainer.config import RunConfig
from guardtrain.trainer.models.sizes import flops_per_token


class Stopper(Guard):
    """A signal to any rank stops all after the same step: it travels with the step's measurement."""

    def __init__(self, config: RunConfig) -> None:
        self._last_step = config.trainer.last_step
        self._received: set[int] = set()
        self.stopped_by: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer = trainer
        trainer.should_stop = trainer.global_step > self._last_step
        # This replaces Lightning's handler, which raises on one rank alone. Lightning restores the old ones.
        for number in STOP_SIGNALS:
            signal.signal(number, self.receive)

    def receive(self, number: int, frame: Any) -> None:
        self._received.add(number)

    def signals(self, pl_module: LightningModule) -> Mapping[str, float]:
        return {number.name: float(number in self._received) for number in STOP_SIGNALS}

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        trainer = self._trainer
        if measurement.step >= self._last_step:
            trainer.should_stop = True  # which also makes Lightning validate once more
        elif received := [number for number in STOP_SIGNALS if measurement.signals[number.name]]:
            self.stopped_by, trainer.should_stop = received[0], True
            if not trainer.lightning_module.schedule_awaits(measurement.step + 1):  # type: ignore[operator]
                trainer.limit_val_batches = 0


class ProgressView(Guard):
    """A bar on a terminal, and ten lines elsewhere."""

    def __init__(self, config: RunConfig) -> None:
        self._total, self._tokens = config.trainer.max_steps, config.data.batch_size * config.data.seq_len
        self._flops = None if config.model.own_key else flops_per_token(config.model, config.data.seq_len)
        self._validation_loss: float | None = None
        self.speeds: deque[float] = deque(maxlen=1000)

    @contextmanager
    def attached(self) -> Iterator[None]:
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._has_bar = shards.rank() == 0 and rich.get_console().is_terminal
        self._clock, self._peak_flops = time.perf_counter(), peak_flops(self.run.device)
        with Progress(*columns, transient=True, refresh_per_second=4, disable=not self._has_bar) as self._bar:
            self._task = self._bar.add_task("", total=self._total, completed=self.run.step())
            yield

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        before, self._clock = self._clock, time.perf_counter()
        speed, step = self._tokens / (self._clock - before), measurement.step
        self.speeds.append(speed)
        self.run.log(
            {"train/tokens_per_second": speed, "train/peak_memory_gb": peak_bytes(self.run.device) / 1e9}
        )
        if self._flops:
            flops = speed * self._flops / shards.world_size()
            self.run.log({"train/tflops": flops / 1e12})
            if self._peak_flops:
                self.run.log({"train/mfu": flops / self._peak_flops})
        text = f"loss {measurement.loss:.3f}"
        if self._validation_loss is not None:
            text += f"  val {self._validation_loss:.3f}"
        text += f"  {speed:,.0f} tokens/s"
        if self._has_bar:
            self._bar.update(self._task, completed=step + 1, description=text)
        elif shards.rank() == 0 and step % max(self._total // 10, 1) == 0:
            say(f"step {step:<5} {text}")

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        self._validation_loss, self._clock = metrics.get("val/loss"), time.perf_counter()
