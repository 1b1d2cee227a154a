"""What `guardtrain run` and `audit` do in each Python process. `_guardtrain_startup.py` calls it after some imports.

It runs in the middle of `import torch`, so it imports the guards only once the script has shown that it trains.
"""

import os
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from guardtrain.records.launch import Launch
from guardtrain.records.originals import Originals

if TYPE_CHECKING:
    from guardtrain.loops.script.attach import Attachment
    from guardtrain.loops.script.trial import Trial


def imported(module: ModuleType) -> None:
    launch = Launch.of_this_process()
    if launch is None:
        return
    if module.__name__ == "torch.optim.optimizer":
        _wrap(module.Optimizer, "__init__", _begin_trial if launch.audits else _make_optimizer, launch)
        if launch.audits:
            _keep_originals(launch)
    elif launch.audits:
        return
    elif module.__name__ == "transformers.trainer":
        _wrap(module.Trainer, "train", partial(_train, "huggingface"), launch)
    else:
        _wrap(module.Trainer, "fit", partial(_train, "lightning"), launch)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any], launch: Launch) -> None:
    original = getattr(kind, name)

    @wraps(original)
    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(launch, owner, lambda: original(owner, *args, **kwargs))

    setattr(kind, name, method)


@cache
def _attachment(launch: Launch, process: int) -> "Attachment | None":
    """A forked process gets one of its own. None if the guards cannot be loaded, which must not end the script."""
    try:
        from guardtrain.loops.script.attach import Attachment
        from guardtrain.loops.session import DEFAULT_KINDS
        from guardtrain.remedies.guard import Remedies

        kinds = (*DEFAULT_KINDS, Remedies) if launch.heal else DEFAULT_KINDS
        return Attachment(launch.output_dir, [kind() for kind in kinds], loggers=[], log_every_n_steps=0)
    except Exception as error:
        print(
            f"guardtrain: The guards cannot be loaded, so this process is not guarded: {error!r}",
            file=sys.stderr,
        )
        return None


def _make_optimizer(launch: Launch, optimizer: Any, make: Callable[[], None]) -> None:
    make()
    if attachment := _attachment(launch, os.getpid()):
        from guardtrain.loops.script import interception

        interception.intercept([optimizer])
        attachment.made(optimizer)


def _keep_originals(launch: Launch) -> None:
    originals, torch = Originals(launch.replies), sys.modules["torch"]
    originals.watch()
    original = torch.save

    @wraps(original)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        originals.keep(f, is_written_over=True)  # torch opens it from compiled code
        original(obj, f, *args, **kwargs)

    vars(torch)["save"] = save


@cache
def _trial(launch: Launch, process: int) -> "Trial":
    from guardtrain.loops.script.trial import Trial

    return Trial(launch)


def _begin_trial(launch: Launch, optimizer: Any, make: Callable[[], None]) -> None:
    make()
    _trial(launch, os.getpid()).made(optimizer)


def _train(adapter: str, launch: Launch, trainer: Any, train: Callable[[], Any]) -> Any:
    """A trainer gets its own adapter, which can retry a step."""
    attachment = _attachment(launch, os.getpid())
    if attachment is None:
        return train()
    from guardtrain.compat.patching import replaced
    from guardtrain.loops.callbacks import Remedies, default_guards

    as_guest = import_module(f"guardtrain.loops.{adapter}").as_guest
    guards = default_guards(Remedies()) if launch.heal else default_guards()
    with replaced(attachment, "is_paused", True), as_guest(trainer, guards, launch.output_dir):
        return train()
