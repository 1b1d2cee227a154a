"""Reproduces an incident from its bundle, in one process, and diagnoses it again with the same guards.

This happens after the run, from files. It is not the rerun inside a run, by which `core/passes.py` repeats
a step that has just failed. It starts an ordinary engine under Lightning or the plain loop, loads the
bundle's state into it, and runs the detection and the investigation, but takes no action.
"""

import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import rich
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from guardtrain.compat import huggingface
from guardtrain.compat.lightning import fast_forward
from guardtrain.compat.patching import replaced
from guardtrain.core.events import build_event
from guardtrain.core.findings import TRENDS, Incident
from guardtrain.core.passes import MicroBatch
from guardtrain.core.policy import Decision
from guardtrain.core.step import Engine
from guardtrain.diagnosis.bundles import TOO_LARGE, load_state
from guardtrain.errors import InputError, choices
from guardtrain.loops.callbacks import BlowupGuard, Diagnosis, SpikeGuard
from guardtrain.loops.lightning import Supervisor
from guardtrain.loops.plain import PlainLoop
from guardtrain.loops.plain_checkpoints import HaltCheckpoint
from guardtrain.loops.script import loop as script
from guardtrain.loops.session import GuardList
from guardtrain.records.bundle import read_manifest, read_part
from guardtrain.records.destination import Destination
from guardtrain.records.journal import Record

_DETECTORS = {"BlowupGuard": BlowupGuard, "SpikeGuard": SpikeGuard}


def replay(
    bundle: str | os.PathLike[str],
    module: Any,
    *,
    callbacks: Sequence[Callback] = (),
    loss_fn: Callable[[Any], Tensor] | None = None,
    **trainer_options: Any,
) -> Record | None:
    """Run a failed step again from its saved bundle, to debug it or to test a fix.

    When a step fails, the guards save its weights, batches and random state under `incidents/<step>` in the
    run folder. This loads them into `module`, runs the step and diagnoses it again. It needs one device,
    however many ranks the run had, and a bundle from one loop replays in any other whose weights have the
    same names. It makes no update, and writes nothing to the run folder.

    Example:
        fault = guardtrain.Fault(target="batch", step=5)
        trainer = L.Trainer(max_steps=10, callbacks=[fault, *guardtrain.default_guards()])
        trainer.fit(model, loader)

        event = guardtrain.replay(f"{trainer.log_dir}/incidents/5", MyModule())
        assert event["cause"] == "batch"

    Args:
        bundle: The incident's folder, as a path or an fsspec URL.
        module: A LightningModule, a `transformers.Trainer`, or any model together with `loss_fn`. A bundle
            of `attach` or `guardtrain run` holds the model's call, and needs only the model. Its weights
            and buffers are overwritten with the bundle's.
        callbacks: More guards, such as your own detectors or a `DivergenceProbe`. Each replaces the built-in
            one of its class.
        loss_fn: Takes a batch and returns its loss, as in `GuardedLoop`.
        **trainer_options: `precision` overrides the run's, so `precision="32-true"` tries the step without
            mixed precision. With a LightningModule, any other option goes to its `Trainer`.

    Returns:
        The new diagnosis, as a dict like a line of `events.jsonl`, or None if the step passes.

    Limits:
        - A bundle has no weights if they did not fit in `Diagnosis(bundle_budget_gb=...)`, and is then
          refused.
        - A bundle of damaged weights holds those weights, and not the update that damaged them.
        - A regression takes many steps to show, so its bundle is only for a look at the weights. A warning says so.
        - Remedies that were in force are not applied.
    """
    stored = _Bundle(bundle)
    given = {type(callback).__name__ for callback in callbacks}
    if missing := [name for name in stored.manifest["needs_detectors"] if name not in given]:
        warnings.warn(
            f"A detector of your own stopped this step, and the replay lacks {', '.join(missing)}, so a pass "
            "proves nothing. Give it in callbacks=[...], or to the command as guards.extra=[{_target_:...}].",
            stacklevel=2,
        )
    if reason := why_no_replay(stored.manifest):
        warnings.warn(f"{reason} A pass proves nothing.", stacklevel=2)
    guards: list[Any] = [Diagnosis(bundle_budget_gb=0)]
    for name, kind in _DETECTORS.items():
        if name in stored.manifest["guards"]:
            guards.append(kind(**stored.manifest["guards"][name]["options"]))
    guards = [
        *callbacks,
        *(guard for guard in guards if not any(isinstance(own, type(guard)) for own in callbacks)),
    ]
    options = {"precision": stored.manifest["precision"]} | trainer_options
    with tempfile.TemporaryDirectory() as scratch, rich.get_console().capture():
        if stored.manifest["loop"] == script.NAME and isinstance(module, nn.Module) and loss_fn is None:
            loss_fn = partial(script.loss_of_call, module)
        if isinstance(module, LightningModule) and loss_fn is None:
            return _under_lightning(stored, module, guards, scratch, options)
        return _in_a_plain_loop(
            stored, *_model_and_loss(module, loss_fn), GuardList(guards), scratch, options
        )


def why_no_replay(manifest: Record) -> str | None:
    event = manifest["event"]
    if event["kind"] in TRENDS and not manifest["needs_detectors"]:
        return f"This {event['kind']} took many steps to show, and a replay runs one."
    return None


class _Bundle:
    """A bundle that has been read from disk."""

    def __init__(self, address: str | os.PathLike[str]) -> None:
        destination = Destination(os.fspath(address))
        folder = destination.fetch_all()
        self.manifest = manifest = read_manifest(folder)
        if not manifest["has_state"]:
            raise InputError(f"{address} has no weights, because " + manifest.get("why_no_state", TOO_LARGE))
        self._parts = [read_part(folder, rank) for rank in range(manifest["world_size"])]
        self.event = manifest["event"]
        # A spike is in the mean over all ranks' batches. Any other failure needs only the ranks that had it.
        everyone = list(range(manifest["world_size"]))
        self._ranks = everyone if self.event["kind"] == "spike" else self.event["ranks"] or everyone

    def micro_batches(self, key: str = "passes") -> list[MicroBatch]:
        return [MicroBatch(**recorded) for rank in self._ranks for recorded in self._parts[rank][key]]

    def diagnose(
        self, engine: Engine, prepare: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    ) -> Record | None:
        """Run the recorded micro-batches as the engine's step, and return its event. `prepare` moves each to
        the device."""
        self._load(engine)
        passes = engine.passes
        passes.current, passes.last_good = (
            [replace(each, args=prepare(each.args)) for each in self.micro_batches(key)]
            for key in ("passes", "last_good_passes")
        )
        if passes.current and passes.last_good:  # shows the guards what a healthy step looks like
            passes.run_again(passes.last_good, "training")
            healthy = passes.measure(with_state=True)
            engine.guards.each(lambda guard: guard.after_passes(healthy, False))
        if passes.current:
            passes.run_again(passes.current, "training")
        measurement = passes.measure(with_state=True) if passes.current else passes.measure_state()
        incident = engine.guards.check(engine.step, measurement)
        if incident is None:
            return None
        incident = engine.handler.diagnose(engine.handler.examine(incident))
        return build_event(self._with_original_ranks(incident, len(passes.current)), Decision("log")).record()

    def _load(self, engine: Engine) -> None:
        load_state(
            engine.state, self._parts, self.event, getattr(engine.loop.model, "translate_weights", dict)
        )
        engine.begin_step()
        for guard in engine.guards.all:
            saved = self.manifest["guards"].get(type(guard).__name__)
            if type(guard).__name__ in _DETECTORS and saved and saved["state"]:
                guard.load_state_dict(saved["state"])
        if (scaler := engine.loop.scaler) and self.manifest["grad_scale"]:
            scaler.load_state_dict(scaler.state_dict() | {"scale": self.manifest["grad_scale"]})

    def _with_original_ranks(self, incident: Incident, count: int) -> Incident:
        """Here the ranks' micro-batches have run one after the other. Work out which rank the bad one came from."""
        if (origin := incident.origin) is None:
            return replace(incident, finding=replace(incident.finding, ranks=self.event["ranks"]))
        index, micro_batch = divmod(origin.micro_batch, max(count // len(self._ranks), 1))
        return replace(incident, origins={self._ranks[index]: replace(origin, micro_batch=micro_batch)})


class _Finished(Exception):
    """Carries the diagnosis out of `Trainer.fit`."""


class _DiagnoseInsteadOfTraining(Callback):
    """Lets Lightning set up the device, the precision and the optimizer, and ends `fit` before its first batch."""

    def __init__(self, stored: _Bundle, supervisor: Supervisor) -> None:
        self._stored, self._supervisor = stored, supervisor

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_from_lightning = self._stored.manifest["loop"] == "lightning"
        index = [0] * is_param_in_hook_signature(pl_module.training_step, "batch_idx", min_args=2)

        def prepare(args: tuple[Any, ...]) -> tuple[Any, ...]:
            return trainer.strategy.batch_to_device(args[0]), *(args[1:] if is_from_lightning else index)

        fast_forward(trainer, self._stored.event["step"])
        assert self._supervisor.session.engine is not None
        raise _Finished(self._stored.diagnose(self._supervisor.session.engine, prepare))


def _under_lightning(
    stored: _Bundle, module: LightningModule, guards: list[Any], scratch: str, options: dict[str, Any]
) -> Record | None:
    settings: dict[str, Any] = {
        "devices": 1,
        "accumulate_grad_batches": len(stored.micro_batches()) or 1,
        "max_steps": stored.event["step"] + 1,
        "limit_val_batches": 0,
        "default_root_dir": scratch,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    supervisor = Supervisor()
    supervisor.session.trains = False
    trainer = Trainer(
        callbacks=[*guards, supervisor, _DiagnoseInsteadOfTraining(stored, supervisor)], **settings | options
    )
    try:
        trainer.fit(module, train_dataloaders=range(1))
    except _Finished as finished:
        return finished.args[0]
    raise InputError(
        "The Trainer ended before its first step. Leave out the options that limit its training."
    )


def _model_and_loss(
    module: Any, loss_fn: Callable[[Any], Tensor] | None
) -> tuple[nn.Module, Callable[[Any], Tensor]]:
    if isinstance(module, nn.Module) and loss_fn is not None:
        return module, loss_fn
    if hasattr(module, "compute_loss") and isinstance(getattr(module, "model", None), nn.Module):
        return module.model, loss_fn or _loss_of_trainer(module)
    raise InputError(
        f"replay got a {type(module).__name__}, and cannot tell how to compute its loss. "
        "Pass a model with loss_fn=, a LightningModule or a transformers.Trainer."
    )


def _loss_of_trainer(trainer: Any) -> Callable[[Any], Tensor]:
    """From a batch to the loss that the trainer's own `training_step` would run backward on."""
    vars(trainer).setdefault("current_gradient_accumulation_steps", 1)  # only training sets it

    def loss_of(batch: Any) -> Any:
        if huggingface.generates(trainer):  # its bundles hold batches that have been generated
            return trainer.compute_loss(trainer.model.train(), batch)
        losses: list[Tensor] = []
        with (
            replaced(trainer.accelerator, "backward", lambda loss, **_: losses.append(loss)),
            replaced(trainer, "current_gradient_accumulation_steps", 1),
        ):
            trainer.training_step(trainer.model, batch, None)
        return sum(losses) if losses else None

    return loss_of


def _in_a_plain_loop(
    stored: _Bundle,
    model: nn.Module,
    loss_fn: Callable[[Any], Tensor],
    guards: GuardList,
    scratch: str,
    options: dict[str, Any],
) -> Record | None:
    if unknown := options.keys() - {"precision"}:
        raise InputError(f"replay takes {min(unknown)} only with a LightningModule. Leave it out.")
    precision, scale = options["precision"], stored.manifest["grad_scale"]
    if str(precision) not in (stored.manifest["precision"], *script.AUTOCAST, "32-true", "32"):
        raise InputError(
            f"replay takes precision={precision!r} only with a LightningModule. "
            f"{choices(str(precision), [*script.AUTOCAST, '32-true'])}"
        )

    def compute(batch: Any) -> Tensor:
        with script.autocast(precision, loop.device):
            return loss_fn(batch)

    optimizer = torch.optim.SGD(model.parameters())  # it only holds the bundle's state and settings
    device = optimizer.param_groups[0]["params"][0].device
    scaler = torch.amp.GradScaler(device.type) if scale else None
    loop = PlainLoop(model, optimizer, compute, scaler, Tensor.backward, guards.faults)
    session = guards.new_session()
    session.trains = False
    loop.look_at_model()
    loop.steps, loop.checkpoints = stored.event["step"], HaltCheckpoint(session, dict)
    try:
        engine = session.start(loop, guards.guards, scratch, [], 0, is_first_rank=True)
        guards.plant_faults(session, loop, lambda: True)
        return stored.diagnose(engine, lambda args: (move_data_to_device(args[0], device),))
    finally:
        session.stop()
