"""Private names of W&B's libraries."""

from collections.abc import Callable
from typing import Any

from guardtrain.compat.patching import existing, replace


def intercept(run: Any, log: Callable[..., None], before_finish: Callable[[], None]) -> Callable[..., None]:
    """Has `log` called in place of the run's, also through `wandb.log`, which is bound already. Returns the run's."""
    send, finish = existing(run, "_log"), existing(run, "_finish")

    def finish_later(*args: Any, **kwargs: Any) -> None:
        try:
            before_finish()
        finally:
            finish(*args, **kwargs)

    replace(run, "_log", log)
    replace(run, "_finish", finish_later)
    return send


def workspace_as_json(workspace: Any) -> str:
    return workspace._to_model().spec.model_dump_json(by_alias=True, exclude_none=True, indent=2)
