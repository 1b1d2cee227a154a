"""Writes the guards' YAML and their reference from the classes. Run it after changing an option or its description."""

import inspect
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import PydanticUndefined

import guardtrain
from guardtrain.trainer.guarding import GUARDS

ROOT = Path(__file__).parents[1]
SECTIONS: dict[str, Any] = GUARDS | {"probe": guardtrain.DivergenceProbe}
SWITCHES: dict[str, dict[str, Any]] = {key: {"enabled": True} for key in SECTIONS} | {
    "recovery": {},  # every detector needs these two
    "regression": {},
    "remedies": {"enabled": False},
    "probe": {"enabled": True, "reference": "native"},
}
"""The trainer's own keys in each section."""
SET_BY_THE_TRAINER = ("modules", "reference", "mapping", "reference_kwargs", "audit")

YAML_HEADER = """\
# The arguments of each guard, which docs/options.md explains. scripts/options.py writes this file from the classes.
# probe.reference is native, te, or your own block as {_target_: ...}. It runs uncompiled and without FP8.
enabled: true
extra: []  # your own detectors, each as {_target_: ..., arguments}
"""
PAGE_HEADER = """\
# Options

<!-- scripts/options.py writes this page from the classes. -->

To change a guard's options, pass your own instance to `default_guards`. It replaces the default of its class.

```python
import guardtrain

guards = guardtrain.default_guards(guardtrain.Recovery(replay=False), guardtrain.SpikeGuard(window=200))
```

In the trainer, write `guards.spike.window=200`, or `guards.spike.enabled=false`. The trainer's other settings
are in [`conf/config.yaml`](../conf/config.yaml). `help()` describes every other name in `guardtrain`.
"""


def options(kind: Any) -> dict[str, tuple[Any, str]]:
    """The default and the description of each."""
    arguments = (inspect.getdoc(kind) or "").partition("Args:\n")[2].partition("\n\n")[0]
    meanings = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.M))
    return {
        name: (field.get_default(call_default_factory=True), " ".join(meanings[name].split()))
        for name, field in getattr(kind, "__pydantic_fields__", {}).items()
    }


def yaml_text() -> str:
    text = YAML_HEADER
    for key, kind in SECTIONS.items():
        values = {
            name: default for name, (default, _) in options(kind).items() if name not in SET_BY_THE_TRAINER
        }
        text += "\n" + yaml.safe_dump({key: SWITCHES[key] | values}, sort_keys=False)
    return text


def page_text() -> str:
    text = PAGE_HEADER
    for key, kind in (
        {f"guards.{key}": kind for key, kind in SECTIONS.items()} | {"faults": guardtrain.Fault}
    ).items():
        if not options(kind):
            continue
        text += f"\n## {kind.__name__}\n\n| In `{key}` | Default | Meaning |\n|---|---|---|\n"
        for name, (default, meaning) in options(kind).items():
            text += f"| `{name}` | {'required' if default is PydanticUndefined else f'`{default!r}`'} | {meaning} |\n"
    return text


FILES = {ROOT / "conf/guards/default.yaml": yaml_text, ROOT / "docs/options.md": page_text}

if __name__ == "__main__":
    for path, write in FILES.items():
        path.write_text(write())
