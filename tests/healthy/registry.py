"""How a run is declared, and the loops that train it with guards or without."""

import copy
import itertools
import json
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import torch
from torch import nn

RUNS = {}


@dataclass
class Training:
    """What a user's script would define."""

    model: nn.Module
    optimizer: torch.optim.Optimizer | list
    batch: Callable
    """From the step to its batch. It is called once, just before the step."""
    loss: Callable
    """From a batch to its loss."""
    error: Callable
    """How badly the model does its task, on fresh data. It is called in eval mode, without gradients."""
    before_step: Callable = lambda step: None
    update: Callable | None = None
    """Called with the step in place of `optimizer.step`."""
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    clip: float | None = None
    accumulate: int = 1
    trainer: dict | None = None
    """Arguments of Lightning's Trainer. With these, all batches are drawn first, and only `clip` and
    `accumulate` of the settings above apply."""

    @property
    def optimizers(self):
        return self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]


@dataclass
class Result:
    state: dict
    """The final tensors by name, under `weights/`, `buffers/` and `optimizer/`."""
    error: float
    learned: bool
    events: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    halt: Exception | None = None
    calls: int = 0
    """How often the loss function was called."""

    def differences(self, other):
        """The names of the tensors that are not bit for bit the same in both."""
        ours, theirs = ({name: _bits(t) for name, t in result.state.items()} for result in (self, other))
        return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))


@dataclass(frozen=True)
class Run:
    name: str
    family: str
    why: str
    steps: int
    goal: float
    """The run has learned if its error ends below this."""
    build: Callable

    def train(self, guards=None, output_dir=None, seed=0):
        """Trains under a list of guards, or with no guardtrain at all for None. Goals are set for seed 0."""
        folder = nullcontext(output_dir) if output_dir else tempfile.TemporaryDirectory()
        with folder as root, torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            training, root, halt = self.build(), Path(root), None
            calls, loss = itertools.count(), training.loss
            training.loss = lambda batch: (next(calls), loss(batch))[1]
            try:
                (_plain if training.trainer is None else _lightning)(training, self.steps, guards, root)
            except _halts(guards) as raised:
                halt = raised
            count = next(calls)
            state, error = _state(training), _error(training)
            return Result(state, error, error < self.goal, *_records(root), halt, count)

    def untrained_error(self, seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return _error(self.build())


def run(steps, goal):
    """Registers a function that returns a `Training`. Its docstring says why the run is hard."""

    def register(build):
        assert build.__name__ not in RUNS, f"two runs are named {build.__name__}"
        family = build.__module__.rpartition(".")[2]
        RUNS[build.__name__] = Run(build.__name__, family, build.__doc__, steps, goal, build)
        return build

    return register


def _halts(guards):
    if guards is None:
        return ()
    import guardtrain

    return guardtrain.GuardHalt


def _plain(training, steps, guards, root):
    loop = nullcontext()
    if guards is not None:
        import guardtrain

        loop = guardtrain.GuardedLoop(training.model, training.optimizer, training.loss, root, guards=guards)
    with loop:
        for step in range(steps):
            training.before_step(step)
            batches = [training.batch(step) for _ in range(training.accumulate)]
            if guards is None:
                for optimizer in training.optimizers:
                    optimizer.zero_grad()
                for batch in batches:
                    (training.loss(batch) / len(batches)).backward()
            if guards is None or loop.forward_backward(*batches).ok:
                if training.clip:
                    nn.utils.clip_grad_norm_(training.model.parameters(), training.clip)
                if training.update:
                    training.update(step)
                else:
                    for optimizer in training.optimizers:
                        optimizer.step()
            if training.scheduler:
                training.scheduler.step()


class _Module(L.LightningModule):
    def __init__(self, training):
        super().__init__()
        self.model, self.loss, self.make_optimizer = training.model, training.loss, lambda: training.optimizer

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer()


def _lightning(training, steps, guards, root):
    options = {"max_epochs": 1} | training.trainer
    epoch = range(steps // options["max_epochs"])
    batches = [training.batch(step) for step in epoch for _ in range(training.accumulate)]
    L.Trainer(
        accelerator="cpu",
        devices=1,
        callbacks=[*(guards or []), *options.pop("callbacks", [])],
        accumulate_grad_batches=training.accumulate,
        gradient_clip_val=training.clip,
        default_root_dir=root,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(_Module(training), torch.utils.data.DataLoader(batches, batch_size=None))


def _state(training):
    state = {f"weights/{name}": weight.detach() for name, weight in training.model.named_parameters()}
    state |= {f"buffers/{name}": buffer for name, buffer in training.model.named_buffers()}
    for index, optimizer in enumerate(training.optimizers):
        for weight, values in optimizer.state_dict()["state"].items():
            kept = {key: torch.as_tensor(value) for key, value in values.items() if value is not None}
            state |= {f"optimizer/{index}/{weight}/{key}": value for key, value in kept.items()}
    return copy.deepcopy(state)


def _bits(tensor):
    """Unlike `torch.equal`, these tell 0.0 from -0.0, and one dtype from another."""
    raw = tensor.to_dense().contiguous().view(-1).view(torch.uint8)
    return tensor.dtype, tensor.shape, raw.numpy().tobytes()


def _error(training):
    torch.manual_seed(12345)
    training.model.eval()
    with torch.no_grad():
        return float(training.error())


def _records(root):
    events, summary = root / "events.jsonl", root / "summary.json"
    return (
        [json.loads(line) for line in events.read_text().splitlines()] if events.exists() else [],
        json.loads(summary.read_text()) if summary.exists() else {},
    )
