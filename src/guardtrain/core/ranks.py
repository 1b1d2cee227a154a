"""Ranks fail together: an error in work that holds a collective is swallowed on all ranks, or on none.

A rank that went on alone would pair its next collective with another one of the others', and hang or corrupt both.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from guardtrain.compat import pytorch
from guardtrain.errors import cause_of
from guardtrain.numerics import shards
from guardtrain.shield import Shield

T = TypeVar("T")
_PATIENCE = timedelta(seconds=20)
"""How long a rank that has failed waits to hear that the others have failed at the same place."""


class OutOfStep(RuntimeError):
    """Some ranks have left work that the others are still in, so the run cannot go on."""


def confirm_failure(what: str, error: Exception) -> None:
    """Return if every rank has failed after the same collectives. Otherwise release the others, and raise.

    The others may be waiting inside a collective, so the ranks meet in the store and not in one.
    """
    if shards.world_size() == 1:
        return
    if isinstance(error, OutOfStep | dist.DistError):
        raise error
    count = pytorch.collectives_so_far()
    key = f"guardtrain/failed/{what}/{count}"
    with suppress(RuntimeError):  # the wait has run out, or the store's host is gone
        if count is not None:
            store = pytorch.store()
            round_, place = divmod(store.add(key, 1) - 1, shards.world_size())
            if place == shards.world_size() - 1:
                store.set(f"{key}/{round_}", "")
            store.wait([f"{key}/{round_}"], _PATIENCE)
            return
    pytorch.abort_collectives()
    raise OutOfStep(
        f"{what} failed on rank {shards.rank()} ({cause_of(error)}), and not on all the others, which wait for it. "
        "Resume from the last checkpoint."
    ) from error


@contextmanager
def together(shield: Shield, what: str) -> Iterator[None]:
    """The shield, for work that may hold a collective."""
    try:
        yield
    except Exception as error:
        confirm_failure(what, error)
        shield.report(what, error)


def all_arrive(place: str, patience: timedelta) -> bool:
    """Whether every rank gets here in time. Those that do not are left alone, since this holds no collective."""
    world = shards.world_size()
    if world == 1:
        return True
    store, key = pytorch.store(), f"guardtrain/arrived/{place}"
    if store.add(key, 1) == world:
        store.set(f"{key}/all", "")
    try:
        store.wait([f"{key}/all"], patience)
    except RuntimeError:  # but the last may have come just now
        return store.add(key, -1) == world - 1 or store.check([f"{key}/all"])
    return True


def gather_from(shield: Shield, what: str, compute: Callable[[], T | None]) -> dict[int, T]:
    """The result of `compute` on each rank that has one. It holds no collective, so it may fail on one rank alone."""
    results = shards.gather(shield.wrap(what, compute)())
    return {rank: result for rank, result in enumerate(results) if result is not None}
