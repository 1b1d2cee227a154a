"""Private names of W&B's libraries."""

from typing import Any


def workspace_as_json(workspace: Any) -> str:
    return workspace._to_model().spec.model_dump_json(by_alias=True, exclude_none=True, indent=2)
