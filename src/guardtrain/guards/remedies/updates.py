"""Runs code just before and after each update, in any loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from guardtrain.engine.watcher import Context
from guardtrain.numerics.blocks import Hook


@contextmanager
def around_updates(
    run: Context, after: Callable[[], None], before: Callable[[Optimizer], None] = lambda optimizer: None
) -> Iterator[None]:
    """`after` may be called more often than `before`.

    Lightning runs the passes inside `optimizer.step`, as its closure, and a skip leaves from there. So the
    closure is no part of the update.
    """

    is_on = True

    def begin(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if optimizer not in run.optimizers():
            return None
        before(optimizer)

        def outside(closure: Any) -> Any:
            def evaluate() -> Any:
                after()
                loss = closure()
                if is_on:  # the remedy may have been undone meanwhile
                    before(optimizer)
                return loss

            return evaluate if callable(closure) else closure

        return (
            (args[0], *map(outside, args[1:2]), *args[2:]),
            {key: outside(value) if key == "closure" else value for key, value in kwargs.items()},
        )

    def end(optimizer: Optimizer, *_: Any) -> None:
        if optimizer in run.optimizers():
            after()

    with register_optimizer_step_pre_hook(Hook(begin)), register_optimizer_step_post_hook(Hook(end)):
        try:
            yield
        finally:
            is_on = False
