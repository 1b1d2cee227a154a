"""What `guardtrain audit` does in a process that trains: it audits the first step, watches two more, and stops.

The ranks talk only as an update is about to begin, which is the one moment at which all are free to.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from guardtrain.auditing.run import CHECKS, check, run_checks
from guardtrain.compat import calls, pytorch
from guardtrain.compat.patching import replaced
from guardtrain.core import ranks
from guardtrain.core.optimizers import held_by, identity
from guardtrain.errors import InputError, cause_of
from guardtrain.loops.script import discovery
from guardtrain.loops.script.first_steps import FirstSteps
from guardtrain.loops.script.tape import Program, Tape
from guardtrain.numerics import shards
from guardtrain.numerics.norms import is_dense
from guardtrain.numerics.trees import tensors_in
from guardtrain.records.audit import OF_A_RUN, OF_A_STEP, Report
from guardtrain.records.launch import Launch

_UPDATES = 2
"""How many are let through. The first often has a learning rate of zero."""
_MICRO_BATCHES = 8
_PATIENCE = timedelta(seconds=60)
"""How long a rank waits for the others to come to their first update."""
_LAST_WAIT = 10.0


class Trial:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._began, self._process = launch, time.time(), os.getpid()
        self._report = Report(
            not_checked=dict.fromkeys(
                self._wanted(OF_A_RUN), "the script ended, or was about to save, too soon"
            )
        )
        self._tape, self._steps = Tape(), FirstSteps()
        self._programs: list[Program | None] = []
        self._has_passes = self._is_busy = False
        self._first: int | None = None
        """The optimizer whose updates are counted."""
        self._updates = 0

        self._taping, self._patches = ExitStack(), ExitStack()
        self._taping.enter_context(self._tape.recording())
        torch.compiler.set_stance("force_eager")  # a graph would hide its calls
        self._patches.enter_context(calls.around(torch.autograd, "backward", self._backward))
        self._patches.enter_context(calls.around(torch, "save", self._save_early))
        self._patches.enter_context(calls.after_loaders(self._steps.loaded))
        # After an overflow, a scaler does not call the optimizer.
        for kind in (GradScaler, *GradScaler.__subclasses__()):
            self._patches.enter_context(
                calls.before(kind, "step", lambda _, optimizer, *rest: self._update(optimizer))
            )
        register_optimizer_step_pre_hook(self._step)

    def _wanted(self, topics: tuple[str, ...]) -> list[str]:
        return [topic for topic in topics if topic not in self._launch.ignore]

    def made(self, optimizer: Optimizer) -> None:
        self._steps.optimizers.add(optimizer)

    def _backward(self, original: Callable[..., Any], tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._is_busy or pytorch.is_in_backward() or os.getpid() != self._process:
            return original(tensors, *args, **kwargs)
        with replaced(self, "_is_busy", True), replaced(self._tape, "is_busy", True):
            losses = tensors_in(tensors)
            if self._steps.before_backward():  # the script has dropped the passes so far
                self._programs.clear()
            if self._first is None and len(self._programs) < _MICRO_BATCHES:
                is_loss = len(losses) == 1 and losses[0].numel() == 1
                self._programs.append(self._tape.program(losses[0]) if is_loss else None)
            original(tensors, *args, **kwargs)
            self._steps.after_backward()
            self._has_passes = True
            return None

    def _step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        closure = kwargs.get("closure", args[1] if args[1:] else None)
        if not callable(closure):
            self._update(optimizer)
            return args, kwargs

        @wraps(closure)
        def and_then_update() -> Any:
            loss = closure()
            self._update(optimizer)
            return loss

        return (args[0], *args[2:]), kwargs | {"closure": and_then_update}

    def _update(self, optimizer: Any) -> None:
        if self._is_busy or not self._has_passes or os.getpid() != self._process:
            return
        with replaced(self, "_is_busy", True):
            if self._first is None:
                self._first = identity(optimizer)
                self._audit(optimizer)
                self._prevent_saving()
            if self._first == identity(optimizer):
                self._has_passes, self._updates = False, self._updates + 1
                self._steps.before_update(optimizer)
                if self._updates > 1:
                    for topic in self._wanted(OF_A_RUN):
                        self._check(topic)
                self._reply()
            if self._updates > _UPDATES:
                self._stop()

    def _check(self, topic: str) -> None:
        self._report.findings = [each for each in self._report.findings if each["topic"] != topic]
        check(self._report, topic, self._steps.checks[topic])

    def _reply(self, is_last: bool = False) -> None:
        """Parts of a model may take turns, as in a GAN. So a weight that has had a gradient by now is not cut off."""
        self._report.findings = [
            each
            for each in self._report.findings
            if each["topic"] != "no gradient" or each["where"] not in self._steps.with_gradient
        ]
        self._launch.reply(self._report, is_last)

    def _audit(self, optimizer: Any) -> None:
        self._taping.close()
        if not ranks.all_arrive("audit", _PATIENCE):
            self._patches.enter_context(shards.alone())
        found = discovery.search([optimizer, *self._steps.optimizers], None, self._tape.called)
        programs = [program for program in self._programs if program]
        topics = self._wanted(OF_A_STEP)
        try:
            if not all(shards.gather(bool(found.models))):
                raise InputError("no module holds the optimizer's weights")
            model, outermost = discovery.as_one(found.models)
            self._steps.begin(model, outermost, [program.batch for program in programs])
            if not all(shards.gather(len(programs) == len(self._programs))):
                raise InputError("the backward pass does not begin at a loss, as in a pipeline")
            report = self._audit_programs(outermost, programs, topics)
        except ranks.OutOfStep:
            raise
        except Exception as error:
            reason = (
                str(error)
                if isinstance(error, InputError)
                else f"running the step again raised {cause_of(error)}"
            )
            report = Report(not_checked=dict.fromkeys(topics, reason[0].lower() + reason[1:].rstrip(".")))
        report.not_checked |= self._report.not_checked
        self._report = report

    def _audit_programs(self, model: nn.Module, programs: list[Program], topics: list[str]) -> Report:
        originals = dict(model.named_parameters())

        def loss_fn(batch: Any) -> Tensor:
            number, *tensors = batch.values() if isinstance(batch, dict) else batch
            weights = {originals[name]: w for name, w in model.named_parameters() if name in originals}
            return programs[number].run(tensors, weights)

        batches = [[number, *program.batch] for number, program in enumerate(programs)]
        with torch.compiler.set_stance("default"):
            return run_checks(
                model,
                loss_fn,
                [dict(enumerate(batch)) if programs[0].has_names else batch for batch in batches],
                {topic: CHECKS[topic] for topic in topics},
                self._launch.memory_budget_gb,
            )

    # Stopping

    def _save_early(self, original: Callable[..., None], obj: Any, *args: Any, **kwargs: Any) -> None:
        """Weights that are saved before the first step are left unwritten. Other data may be read again."""
        weights = {shards.local(weight).data_ptr() for weight in held_by(self._steps.optimizers)}
        saved = {shards.local(tensor).data_ptr() for tensor in tensors_in(obj) if is_dense(tensor)}
        if weights.isdisjoint(saved) and not isinstance(obj, nn.Module):
            original(obj, *args, **kwargs)

    def _prevent_saving(self) -> None:
        """Weights are saved through one of these. Before that, a script may make a folder or delete an older file."""
        for owner, name in (
            (nn.Module, "state_dict"),
            (torch, "save"),
            (torch.jit, "script"),
            (torch.jit, "trace"),
        ):
            self._patches.enter_context(calls.before(owner, name, self._about_to_save))
        self._scratch = Path(tempfile.gettempdir())
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, args: Any) -> None:
        with suppress(OSError, TypeError, ValueError):
            if event in ("os.remove", "os.rename", "shutil.rmtree") or (
                event == "open" and args[2] & os.O_TRUNC
            ):
                path = Path(args[event == "os.rename"])
                if (path.is_file() or path.is_dir()) and path.stat().st_mtime < self._began:
                    self._about_to_save()
            elif event == "os.mkdir":
                path = Path(args[0]).absolute()
                is_scratch = path.name == "__pycache__" or path.parent == self._scratch
                if not path.exists() and not is_scratch:
                    self._about_to_save()
            elif event in ("os.system", "subprocess.Popen"):
                self._about_to_save()

    def _about_to_save(self, *_: Any) -> None:
        if not self._is_busy and os.getpid() == self._process:
            self._is_busy = True
            self._stop()

    def _stop(self) -> NoReturn:
        """With no exception, which the script could answer with a save."""
        if "workers" in self._wanted(OF_A_RUN):
            self._steps.load_more()
            self._check("workers")
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        self._reply(is_last=True)
        # The command now ends all its processes. If this one went first, a shell script would go on to its next line.
        try:
            time.sleep(_LAST_WAIT)
        finally:
            os._exit(1)
