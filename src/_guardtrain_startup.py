"""Hides a Transformer Engine (TE) that has no compiled kernels. `guardtrain.pth` runs this as Python starts.

guardtrain's `te` extra installs only TE's Python code, and importing that alone raises RuntimeError. Libraries
such as peft import TE whenever they find it, so they would stop working. So the finder of the folder that has
such a TE passes it over, until `guardtrain.te_reference.install` reveals it.

Every Python process pays for this file, so it imports almost nothing, and not guardtrain.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def hide_te_without_kernels() -> None:
    spec = PathFinder.find_spec("transformer_engine")
    if spec is None or spec.origin is None:
        return
    package = os.path.dirname(spec.origin)
    site = os.path.dirname(package)
    folders = (package, os.path.join(package, "wheel_lib"), site)  # where TE itself looks
    finder = sys.path_importer_cache.get(site)
    if finder is None or any(os.path.exists(os.path.join(f, "libtransformer_engine.so")) for f in folders):
        return
    find_any = finder.find_spec

    def find_spec(name: str, target: None = None) -> ModuleSpec | None:
        return None if name == "transformer_engine" else find_any(name, target)

    vars(finder).update(find_spec=find_spec, hides_te=True)
