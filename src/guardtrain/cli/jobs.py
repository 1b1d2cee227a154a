"""Turns a config that Hydra has composed into a job, and runs it alone or as part of a sweep."""

import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from guardtrain.cli import exits, interpolations, launch
from guardtrain.cli.ledger import Entry, Ledger
from guardtrain.errors import InputError, refuse_url
from guardtrain.files import new_folder
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.launch import Launch
from guardtrain.records.secrets import Key, concealed, redacted, redacted_override, secrets_of
from guardtrain.records.settings import settings_of
from guardtrain.reports.origin import Origin, key_of
from guardtrain.trainer.checkpoint_files import list_checkpoints
from guardtrain.trainer.defaults import LENGTH, changes_since
from guardtrain.trainer.job import Job, prepare, with_references


@dataclass(frozen=True)
class Request:
    """What the user asked of one job."""

    values: dict[str, Any]
    references: dict[Key, str]
    """The values that came from the environment."""
    origin: Origin
    is_dated: bool
    """Whether its folder is named after the time. Such a job is not requeued: it would not find the folder again."""

    @classmethod
    def of(cls, config: DictConfig) -> "Request":
        settings = HydraConfig.get()
        values = interpolations.resolved(config)
        written: Any = OmegaConf.to_container(config, resolve=False)
        values["name"] = values["name"] or settings.runtime.choices["recipe"]
        origin = Origin(
            {
                group: str(option)
                for group, option in settings.runtime.choices.items()
                if "hydra/" not in group
            },
            [key_of(override) for override in settings.overrides.task],
            [key for key, value in settings_of(written).items() if "${" in str(value)],
        )
        is_dated = "${now:" in str([config, settings.run, settings.sweep])
        return cls(values, interpolations.from_environment(config), origin, is_dated)

    @property
    def stored(self) -> dict[str, Any]:
        """For a job that is invalid, and so has no `Job.stored`."""
        return redacted(with_references(self.values, self.references))

    def conceal(self, text: str) -> str:
        return concealed(secrets_of(self.values, self.stored), text)

    def prepare(self, folder: Path) -> tuple[Job, Origin]:
        job = prepare(self.values | {"output_dir": str(folder)}, self.references)
        asked, made = settings_of(self.values), settings_of(job.config.model_dump(mode="json"))
        filled_in = [key for key, value in made.items() if asked.get(key) != value]  # by a pretrained model
        return job, replace(self.origin, derived=[*self.origin.derived, *filled_in])


def default_folder(name: str) -> Path:
    """A new folder under runs/. Commands that start in the same second each get their own."""
    return new_folder(Path("runs") / name)


def run_alone(request: Request, stamp: str) -> int:
    """Run the only job of a command. `stamp` is the time, for the name of its default folder."""
    command = Launch.of_this_process()
    if command and command.audits:  # it leaves nothing behind, and must see a bad step as it is
        request.values["output_dir"], tempfile.tempdir = str(Path(command.replies, "run")), command.replies
        request.values["wandb"]["mode"], request.values["guards"]["enabled"] = "disabled", False
    given, hydras = request.values["output_dir"], HydraConfig.get().run.dir
    if given is None and hydras != ".":
        given = hydras
    if given is None and launch.is_started_by_cluster():
        raise InputError("Under torchrun or SLURM, set output_dir to a folder that all nodes share.")
    refuse_url(given, "output_dir")
    folder = Path(str(given)).expanduser() if given else default_folder(f"{request.values['name']}-{stamp}")
    resumes = bool(given) and not request.is_dated
    try:
        job, origin = request.prepare(folder)
        code = launch.run(job, origin=origin, resumes=resumes)
    except InputError as error:
        raise InputError(request.conceal(str(error))) from None
    finally:
        if not given:
            with suppress(OSError):  # it is empty only if the run never began
                os.removedirs(folder)
    if code == launch.REQUEUED and resumes:
        launch.requeue([RunFolder(job.config.output_dir)])
    return code


def run_in_sweep(request: Request, entry: Entry, ledger: Ledger, swept: set[str], is_in_command: bool) -> int:
    """Run one job of a sweep, and return its exit code.

    If the job fails, that is recorded in its folder and the sweep goes on. `InputError` is raised only for a
    mistake that ends the whole sweep, such as a folder that holds another job. `is_in_command` says that this
    is the command's own process, and not one that a Hydra launcher started.
    """
    settings, folder = HydraConfig.get(), RunFolder(entry.folder)
    request.values["wandb"]["group"] = request.values["wandb"]["group"] or Path(settings.sweep.dir).name
    if int(os.environ.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:
        raise InputError(
            "submitit's local launcher would start the whole job in each task. "
            "Set hydra.launcher.tasks_per_node=1, and the ranks with trainer.devices."
        )
    overrides: Any = OmegaConf.to_container(settings.overrides.task, resolve=False)
    say(f"\nJob {entry.number}: {' '.join(map(redacted_override, overrides))}", "bold")
    own = [
        request.conceal(redacted_override(each)).lstrip("+") for each in overrides if key_of(each) in swept
    ]
    tracking = request.values["wandb"]
    if tracking["name"] is None and own:
        tracking["name"] = " ".join(own)
    if isinstance(tracking["tags"], list):
        tracking["tags"] += own
    request.values["output_dir"] = entry.folder
    resumes = not request.is_dated
    has_trained = bool(list_checkpoints(folder.checkpoints)) and bool(folder.read_config())
    try:
        job, origin = request.prepare(folder.path)
        # Folders go by job number, so another sweep's job would be resumed and shown as this one.
        changed = changes_since(folder.read_config(), job.config, job.stored) if has_trained else {}
        if others := [phrase for key, phrase in changed.items() if key not in LENGTH]:
            raise InputError(
                f"{folder.path} holds another job: this one has {', '.join(others)}. "
                "Choose another hydra.sweep.dir."
            )
        if is_in_command:
            return launch.run(job, origin=origin, resumes=resumes)
        is_rank = launch.is_started_by_cluster()
        with _under_launcher(ledger) as stop, nullcontext() if is_rank else ledger.training(entry.number):
            number = stop()
            return 128 + number if number else launch.run(job, origin=origin, stop=stop, resumes=resumes)
    except InputError as error:
        if has_trained:
            raise InputError(request.conceal(str(error))) from None
        code, status, problem = exits.BAD_INPUT, "invalid", str(error)
    except Exception as error:
        traceback.print_exc()
        code, status, problem = exits.CRASHED, "crashed", f"{type(error).__name__}: {error}"
    if launch.is_first_rank():
        with folder.held():
            exits.report(problem := request.conceal(problem))
            if not has_trained:
                launch.make_way(folder)
                folder.write_config(request.stored)
                request.origin.write(folder.path)
            known = folder.read_summary() if has_trained else {"name": request.values["name"]}
            folder.write_summary(known | {"status": status, "error": problem})
    return code


@contextmanager
def _under_launcher(ledger: Ledger) -> Iterator[Callable[[], int | None]]:
    """Yields a function that gives the signal with which the job should stop, if there is one.

    submitit's handler of SIGUSR2 requeues the job and exits at once. It has to wait until the job has saved.
    """
    os.environ["TTY_COMPATIBLE"] = "0"  # the progress bars of several jobs would overwrite each other
    signal.signal(signal.SIGINT, lambda *_: None)  # one that came before the job is in the ledger
    received: list[int] = []

    def stop_first(number: int, frame: Any) -> None:
        received.append(number)
        signal.raise_signal(signal.SIGTERM)

    submitits = signal.getsignal(signal.SIGUSR2)
    if callable(submitits):
        signal.signal(signal.SIGUSR2, stop_first)
    try:
        yield lambda: signal.SIGTERM if received else ledger.stop_signal()
    finally:
        signal.signal(signal.SIGUSR2, submitits)
    if received:
        try:
            signal.raise_signal(signal.SIGUSR2)
        except Exception as error:  # its way to say that the job has no tries left
            exits.report(error)
