"""Composes configs with Hydra, and hands them to one job or to a sweep.

Hydra reports bad input with a traceback and exit code 1. Here its errors are caught and turned into one line
that says what to change.
"""

import os
import re
import sys
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import (
    HydraException,
    InstantiationException,
    MissingConfigException,
    OverrideParseException,
)
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from guardtrain.cli import exits, jobs
from guardtrain.cli.recipes import find_recipes
from guardtrain.cli.sweep import NoLoss, Stop, Sweep
from guardtrain.errors import InputError, choices, refuse_url
from guardtrain.records.launch import Launch
from guardtrain.reports.origin import key_of
from guardtrain.trainer.defaults import stored_config
from guardtrain.trainer.settings import packaged

_OF_BAD_INPUT = (HydraException, OmegaConfBaseException, OSError, RecursionError)


class _Task:
    """What Hydra calls for each composed config. A launcher may pickle it."""

    def __init__(self) -> None:
        self.stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
        self.sweep: Sweep | None = None
        self.code = exits.FINISHED
        self.error: Exception | None = None

    def run(self, config: DictConfig) -> float | NoLoss | None:
        def request() -> jobs.Request:
            try:
                return jobs.Request.of(config)
            except OmegaConfBaseException as error:
                raise _translate(error, {}) from None

        if self.sweep:
            return self.sweep.run_job(request)
        try:
            self.code = jobs.run_alone(request(), self.stamp)
        except Exception as error:
            self.error = error  # Hydra would add a line of its own to it
        return None


class Start(Callback):
    """Checks the folder before Hydra makes it, and sets a sweep up in the command's own process.

    Hydra builds its callbacks by name and can pass them no objects, so `run_hydra` sets them on the class.
    """

    task: ClassVar[_Task]
    until_the_end: ClassVar[ExitStack]

    def _check(self, folder: str, name: str) -> None:
        try:
            refuse_url(folder, name)
        except InputError as error:
            self.task.error = error
            raise Stop from None  # Hydra turns any Exception here into a warning

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._check(str(config.hydra.run.dir), "hydra.run.dir")

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        settings = config.hydra
        folder = str(settings.sweep.dir)
        self._check(folder, "The sweep's folder")
        # Launchers start `python -m`, which would look in the working folder first.
        os.environ["PYTHONSAFEPATH"] = "1"
        is_dated = self.task.stamp in folder or "${now:" in str(config)
        if "max_failure_rate" in settings.sweeper:  # or Optuna's would announce an end that does not come
            with read_write(settings):
                settings.sweeper.max_failure_rate = 1.0
        has_launcher = settings.runtime.choices["hydra/launcher"] != "basic"
        asked: Any = OmegaConf.to_container(settings.overrides.task, resolve=False)
        swept = {
            each.key_or_group
            for each in OverridesParser.create().parse_overrides(asked)
            if each.is_sweep_override()
        }
        swept |= set(map(key_of, settings.sweeper.get("params") or ()))
        self.task.sweep = Sweep(Path(folder), not is_dated, has_launcher, swept)
        self.task.sweep.pass_signals_on(self.until_the_end)


def run_hydra() -> int:
    """Run the job or the sweep that `sys.argv` asks for, and return the exit code."""
    if (launch := Launch.of_this_process()) and launch.audits and {"-m", "--multirun"} & set(sys.argv):
        raise InputError("An audit takes one job. Leave out -m, and give each key one value.")
    broken, task = register_recipes(), _Task()
    OmegaConf.register_new_resolver(
        "sweep_dir", lambda given: given or str(jobs.default_folder(f"sweep-{task.stamp}")), use_cache=True
    )
    start = {"_target_": f"{__name__}.{Start.__name__}"}
    ConfigStore.instance().store(
        "config", HydraConf(callbacks={"guardtrain": start}), "hydra", provider="hydra"
    )
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit with 1
    # Hydra's parser refuses a flag between two overrides.
    sys.argv[1:] = sorted(map(_quoted, sys.argv[1:]), key=lambda word: word not in ("-m", "--multirun"))

    def job(config: DictConfig) -> float | NoLoss | None:
        return task.run(config)

    try:
        with ExitStack() as stack:
            Start.task, Start.until_the_end = task, stack
            hydra.main(config_path=str(packaged("conf")), config_name="config", version_base="1.3")(job)()
    except Stop:
        pass
    except Exception as error:
        # submitit composes a job's config in the job, and brings back only the text of an error.
        is_bad_input = isinstance(error, _OF_BAD_INPUT) or "Could not override" in str(error)
        # Once jobs have run, a ValueError is the sweeper's. Optuna raises one if every trial has failed.
        is_bad_input |= isinstance(error, ValueError) and not (task.sweep and task.sweep.has_begun())
        task.error = _translate(error, broken) if is_bad_input else error
    if task.sweep:
        return task.sweep.finish(task.error)
    if task.error:
        raise task.error
    return task.code


def register_recipes() -> dict[str, InputError]:
    """Make every recipe an option of Hydra's `recipe` group.

    The errors of broken files are returned by name, so that only a command that uses one fails.
    """
    broken = {}
    for name, recipe in find_recipes().items():
        try:
            values = recipe.load()
        except InputError as error:
            broken[name] = error
            continue
        if isinstance(defaults := values.get("defaults"), list) and "_self_" not in defaults:
            overrides = [
                entry
                for entry in defaults
                if isinstance(entry, dict) and any(str(key).startswith("override ") for key in entry)
            ]
            values["defaults"] = [
                *(entry for entry in defaults if entry not in overrides),
                "_self_",
                *overrides,
            ]
        ConfigStore.instance().store(group="recipe", name=name, node=values, package="_global_")
    return broken


def _quoted(argument: str) -> str:
    """Quote a path in an override, since Hydra refuses accents and brackets in a bare value."""
    key, _, value = argument.partition("=")
    is_path = key.lstrip("+").endswith(("path", "dir", "resume_from", "pretrained", "tokenizer"))
    is_syntax = (
        value == "null"
        or value.startswith(("[", "'", '"', "${"))
        or ("," in value and not Path(value).exists())
    )
    return (
        "{}='{}'".format(key, value.replace("'", "\\'")) if is_path and value and not is_syntax else argument
    )


def _translate(error: Exception, broken: dict[str, InputError]) -> InputError:
    text = str(error).strip()
    if isinstance(error, OSError) and error.filename:
        return InputError.from_os(error)
    if isinstance(error, RecursionError):
        return InputError(
            "The recipe's defaults lead back to itself, or an override nests too deeply. "
            "To extend a packaged recipe, give yours another name."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return broken.get(name) or InputError(
            f"There is no {group} named {name}. {choices(name, error.options or [])}"
        )
    if match := re.search(r"Could not override '([^']+)'", text):
        return _unknown_key(match[1])
    if isinstance(error, InstantiationException) and error.__cause__:
        cause = " ".join(str(error.__cause__).split())
        return InputError(
            f"Hydra could not set up its plugin. Check its options and its installation. {cause}"
        )
    if isinstance(error, OverrideParseException):
        return InputError(
            f"{error.override} is not an override. Write key=value, and quote a value with odd characters."
        )
    if "To sweep over it, add --multirun" in text:
        return InputError(
            f"{text.splitlines()[0]}. Add -m to sweep over the values, write a list as [a,b], or quote them."
        )
    return InputError(" ".join(text.splitlines()[:3]))


def _unknown_key(key: str) -> InputError:
    section: Any = stored_config({"name": "", "output_dir": ""}).model_dump() | {"recipe": None}
    for part in key.split("."):
        if not isinstance(section, dict) or part not in section:
            break
        section = section[part]
    if not isinstance(section, dict):
        return InputError(f"{key} is not a setting.")
    addition = f"To add it, write ++{key}=..."
    if not section.keys() - {"_target_"}:
        return InputError(f"{key} is not set yet. {addition}")
    takes_arguments = "_target_" in section or key.startswith("schedule.")
    return InputError(
        f"{key} is not a setting. {choices(part, section)} {addition * takes_arguments}".strip()
    )
