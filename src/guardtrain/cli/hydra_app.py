"""Composes configs with Hydra, and runs one job or a sweep."""

import os
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from guardtrain.cli import exits, launch
from guardtrain.cli.recipes import find_recipes
from guardtrain.cli.views import show_comparison
from guardtrain.errors import InputError, choices
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.training.defaults import changes_since, packaged, stored_config
from guardtrain.training.job import prepare

_LENGTH = ("trainer.max_steps", "trainer.stop_after_step")


class _Jobs:
    """What Hydra calls for each composed config."""

    def __init__(self, stamp: str) -> None:
        self._stamp = stamp
        self.codes: list[int] = []
        self.sweep: list[Path] = []

    def run(self, config: DictConfig) -> None:
        settings = HydraConfig.get()
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        values["name"] = values["name"] or settings.runtime.choices["recipe"]
        # A requeued job must come back to its folder, which it cannot if that is named after the time.
        is_dated = "${now:" in str([config, settings.run, settings.sweep])
        if settings.mode != RunMode.MULTIRUN:
            if values["output_dir"] is None and settings.run.dir != ".":
                values["output_dir"] = settings.run.dir
            if values["output_dir"] is None and launch.is_started_by_cluster():
                raise InputError("Under torchrun or SLURM, set output_dir to a folder that all nodes share.")
            folder = Path(
                str(values["output_dir"] or _unused(f"{values['name']}-{self._stamp}"))
            ).expanduser()
            job = prepare(values | {"output_dir": str(folder)})
            self.codes.append(launch.run(job, resumes=values["output_dir"] is not None and not is_dated))
        elif not self.codes or self.codes[-1] < 128:  # a signal ends the sweep
            self.sweep.append(Path(settings.sweep.dir) / str(settings.sweep.subdir))
            values["wandb"]["group"] = values["wandb"]["group"] or Path(settings.sweep.dir).name
            say(f"\nJob {settings.job.num}: {' '.join(settings.overrides.task)}", "bold")
            resumes = self._stamp not in str(settings.sweep.dir) and not is_dated
            self.codes.append(_run_in_sweep(values | {"output_dir": str(self.sweep[-1])}, resumes))


def run_hydra() -> int:
    broken = register_recipes()
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
    OmegaConf.register_new_resolver(
        "sweep_dir", lambda given: given or str(_unused(f"sweep-{stamp}")), use_cache=True
    )
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit with 1
    # Hydra's parser refuses a flag between two overrides.
    sys.argv[1:] = sorted(map(_quoted, sys.argv[1:]), key=lambda word: word not in ("-m", "--multirun"))
    jobs = _Jobs(stamp)
    errors: list[Exception] = []

    @hydra.main(config_path=str(packaged("conf")), config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        try:
            if not errors:
                jobs.run(config)
        except Exception as error:
            errors.append(error)  # Hydra would add a line of its own to it

    try:
        job()
    except (HydraException, OmegaConfBaseException, ValueError, OSError, RecursionError) as error:
        raise _translate(error, broken) from None
    if errors:
        raise _translate(errors[0], broken) if isinstance(errors[0], OmegaConfBaseException) else errors[0]
    if jobs.sweep:
        home = Path(os.path.commonpath([run.parent for run in jobs.sweep]))
        show_comparison([run for run in jobs.sweep if RunFolder(run).is_run()], home / "comparison.html")
    return max(jobs.codes, default=exits.FINISHED)


def _run_in_sweep(values: dict[str, Any], resumes: bool) -> int:
    folder = RunFolder(values["output_dir"])
    has_trained = folder.checkpoints.exists() and bool(folder.read_config())
    try:
        job = prepare(values)
        # Folders go by job number, so another sweep's job would be resumed and shown as this one.
        changed = changes_since(folder.read_config(), job.config) if has_trained else {}
        if others := [phrase for key, phrase in changed.items() if key not in _LENGTH]:
            raise InputError(
                f"{folder.path} holds another job: this one has {', '.join(others)}. "
                "Choose another hydra.sweep.dir."
            )
        return launch.run(job, resumes=resumes)
    except InputError as error:
        if has_trained:
            raise
        with folder.held():
            exits.report(error)
            folder.write_config(values)
            folder.write_summary({"name": values["name"], "status": "invalid", "error": str(error)})
        return exits.BAD_INPUT


def register_recipes() -> dict[str, InputError]:
    """A broken file is an error only for those who use it."""
    broken = {}
    for name, recipe in find_recipes().items():
        try:
            values = recipe.load()
        except InputError as error:
            broken[name] = error
            continue
        if isinstance(defaults := values.get("defaults"), list) and "_self_" not in defaults:
            overrides = [
                entry for entry in defaults if isinstance(entry, dict) and str(*entry).startswith("override ")
            ]
            values["defaults"] = [
                *(entry for entry in defaults if entry not in overrides),
                "_self_",
                *overrides,
            ]
        ConfigStore.instance().store(group="recipe", name=name, node=values, package="_global_")
    return broken


def _quoted(argument: str) -> str:
    """Hydra's grammar refuses accents and brackets in a bare value, and paths have them."""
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


def _unused(name: str) -> Path:
    path, attempt = Path("runs") / name, 1
    while path.exists():
        attempt += 1
        path = path.with_name(f"{name}-{attempt}")
    return path


def _translate(error: Exception, broken: dict[str, InputError]) -> InputError:
    text = str(error).strip()
    if isinstance(error, OSError) and error.filename:
        return InputError.from_os(error)
    if isinstance(error, RecursionError):
        return InputError(
            "The recipe's defaults lead back to itself. To extend a packaged recipe, give yours another name."
        )
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return broken.get(name) or InputError(
            f"There is no {group} named {name}. {choices(name, error.options or [])}"
        )
    if match := re.match(r"Could not override '([^']+)'", text):
        return _unknown_key(match[1])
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
        if section == {}:
            return InputError(f"{key} is not set yet. To add it, write ++{key}=...")
        if not isinstance(section, dict) or part not in section:
            break
        section = section[part]
    options = choices(part, section) if isinstance(section, dict) else ""
    return InputError(f"{key} is not a setting. {options}".strip())
