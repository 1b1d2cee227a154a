"""Reads what earlier releases stored. Each function gives today's form, and leaves that form as it is.

A key or a file that is only missing needs nothing here: its reader takes the default.
"""

import re
import shutil
from pathlib import Path
from typing import Any

from guardtrain.files import write_text
from guardtrain.records.event import without_quotations
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Journal, encode

State = dict[str, Any]


def session(state: State) -> State:
    """The state that the guards share, from a checkpoint."""
    recorder = {"run_id": None, "probed": {}} | state["recorder"]
    if "applied" not in recorder:
        applied, logged = recorder.get("hard_batches", (0, 0))
        recorder |= {"applied": {"spike": applied}, "logged": {"spike": logged}}
    has_acted = any(count for name, count in recorder["counts"].items() if name != "events")
    return (
        {"regression": {}}
        | state
        | {"recorder": recorder | {"health": _health(recorder.get("health"), has_acted)}}
    )


def _health(state: State | None, has_acted: bool) -> State:
    """Every ailment was once a measured harm."""
    state = state or {"ailments": {}, "was_ill": False, "well_at": None}
    if "findings" not in state:
        since = (state["well_at"] or 0) + 1
        findings = {
            key: {"text": text, "is_harm": True, "since": since} for key, text in state["ailments"].items()
        }
        state = {
            "findings": findings,
            "has_acted": has_acted or state["was_ill"],
            "well_at": state["well_at"],
        }
    renamed = {"leap": "regression: ruin", "ruin": "regression: ruin", "step": "failing steps"}
    return state | {"findings": {renamed.get(key, key): each for key, each in state["findings"].items()}}


def blowup_guard(state: State) -> State:
    """It was once the norms by name, with the first step's sizes under the empty name."""
    if isinstance(state.get("norms"), dict):
        return state
    return {"norms": {name: norm for name, norm in state.items() if name}, "first": dict(state.get("", {}))}


def regression_guard(state: State) -> State:
    """The first loss was once kept beside the curve."""
    if "start" not in state:
        return state
    return {"curve": state["curve"] | {"first": state["start"]}, "reported": state["reported"]}


def bundle_manifest(manifest: State) -> State:
    return {"loop": "lightning", "needs_detectors": []} | manifest


def hide_private_parts(folder: RunFolder) -> None:
    """A published folder once had its bundles, snapshots and the text of exceptions in view."""
    plain = RunFolder(folder.path)
    if not (folder.is_published and folder.is_run()) or "run_id" in folder.read_summary():
        return
    for old, new in ((plain.incidents, folder.incidents), (plain.snapshots, folder.snapshots)):
        if old.is_dir() and not new.exists():
            old.rename(new)
    for path in filter(Path.exists, (folder.events.path, folder.events.superseded_path)):
        text = "".join(encode(without_quotations(event)) for event in Journal(path))
        if not (whole := folder.private(path.name)).exists():
            shutil.copyfile(path, whole)
        write_text(path, re.sub(r"\bincidents/(?=\d)", f"{folder.incidents.name}/", text))


def wandb_id(folder: Path) -> str | None:
    """A run folder once had only W&B's own files, which are named by the ID."""
    parts = sorted(folder.glob("wandb/*run-[0-9]*/run-*.wandb"), key=lambda part: part.stat().st_mtime)
    return parts[-1].stem.removeprefix("run-") if parts else None
