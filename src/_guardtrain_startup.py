"""What `guardtrain.pth` runs as Python starts. Every process pays for it, so it imports almost nothing.

It hides a Transformer Engine (TE) that has no compiled kernels. guardtrain's `te` extra installs only TE's Python
code, and importing that alone raises RuntimeError. Libraries such as peft import TE whenever they find it, so they
would stop working. So the finder of the folder that has such a TE passes it over, until
`guardtrain.te_reference.install` reveals it.

Under `guardtrain run` it also waits for torch. Unlike a `sitecustomize` on PYTHONPATH, this takes nothing of the
user's away, and outlasts a shell script that sets that variable.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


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


def guard_under_run() -> None:
    if os.environ.get("PYTHON_GUARDTRAIN_RUN"):
        sys.meta_path.insert(0, _AfterImport())  # type: ignore[arg-type]


class _AfterImport:
    """Shows guardtrain the modules that make optimizers and trainers, as soon as they have loaded."""

    watched = ("torch.optim.optimizer", "lightning.pytorch.trainer.trainer", "transformers.trainer")

    def find_spec(self, name: str, path: list[str] | None = None, target: None = None) -> ModuleSpec | None:
        if name not in self.watched:
            return None
        found = (
            finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, _AfterImport)
        )
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                from guardtrain.loops.everywhere import imported

                imported(module)

            vars(spec.loader).update(exec_module=exec_module)
        return spec
