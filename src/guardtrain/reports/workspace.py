"""The saved W&B workspace."""

from typing import Any

from guardtrain.compat.wandb import workspace_as_json
from guardtrain.errors import InputError
from guardtrain.records.event import COUNTERS, EVENTS_TABLE, STEP_KEY, VERDICT_PANEL

_PINNED = ("health", "first_cause.topic", "status", "val_loss", "guards/remedies")
"""Beside each run's name in the list of runs."""


def build(entity: str, project: str) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        from wandb_workspaces import workspaces
    except ImportError:
        raise InputError(
            "The dashboard needs wandb-workspaces. Install guardtrain's `dashboard` extra."
        ) from None

    def plot(title: str, *keys: str, **options: Any) -> Any:
        return panels.LinePlot(title=title, x=STEP_KEY, y=list(keys), **options)

    sections = {
        "Verdict": [
            panels.MediaBrowser(title="The verdict and its reasons", media_keys=[VERDICT_PANEL]),
            plot("Suspect: 1 while something is open that may be harm", "guards/suspect"),
            plot("Degraded: 1 while the model is worse than it was", "guards/degraded"),
        ],
        "Health": [
            plot("Loss", "train/loss", "val/loss"),
            plot("Regressions so far", "guards/regressions"),
            plot("Gradient norm", "grad_norm/total", log_y=True),
            plot("Gradient norm by block", metric_regex="^grad_norm/(?!total$)", log_y=True),
            plot("Learning rate", "train/lr"),
            plot("Tokens per second", "train/tokens_per_second"),
            plot("Model FLOPs utilisation", "train/mfu"),
            plot("Peak memory, GB", "train/peak_memory_gb"),
            plot("Largest attention logit", "drift/attention_logit", log_y=True),
        ],
        "Guard events": [
            panels.WeavePanelSummaryTable(table_name=EVENTS_TABLE),
            plot("Actions so far", *(f"guards/{name}" for name in COUNTERS.values())),
            plot("Remedies, and their factor on the rate", metric_regex="^guards/(remedies|lr_factor)$"),
            plot("Hard batches applied so far", "guards/hard_batches"),
            plot("Setup findings so far", "guards/setup_findings"),
            plot("Events so far", "guards/events"),
        ],
        "TE against native": [
            plot("Error over rounding noise, by block", metric_regex="^divergence/", log_y=True)
        ],
        "Sweep comparison": [
            plot("Validation loss by recipe", "val/loss", groupby="name", groupby_rangefunc="minmax"),
            panels.BarPlot(title="Final validation loss", metrics=["val_loss"]),
            panels.BarPlot(title="Actions", metrics=list(COUNTERS.values())),
            panels.BarPlot(title="Hard batches", metrics=["hard_batches"]),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="guardtrain",
        runset_settings=workspaces.RunsetSettings(pinned_columns=[f"summary:{key}" for key in _PINNED]),
        sections=[
            workspaces.Section(name=name, panels=members, is_open=True) for name, members in sections.items()
        ],
    )


def as_json(entity: str, project: str) -> str:
    """The workspace as W&B's server would get it."""
    return workspace_as_json(build(entity, project))


def save(entity: str, project: str) -> str:
    """Returns the workspace's address."""
    import wandb

    workspace = build(entity, project)
    try:
        if not wandb.login(prompt=False):
            raise RuntimeError("there is no API key")
        return workspace.save().url
    except Exception as error:  # the client has no common base for its errors
        raise InputError(
            f"W&B did not save the workspace ({error}). Run `wandb login`, and check --entity."
        ) from None
