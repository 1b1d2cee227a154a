"""The global random streams: torch's on the CPU and on each device, Python's and NumPy's."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RngState = dict[str, Any]


def capture(device: torch.device) -> RngState:
    state = {"cpu": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type != "cpu":
        module = torch.get_device_module(device)
        state[device.type] = module.get_rng_state(device)
        state["others"] = {index: module.get_rng_state(index) for index in _others(device)}
    return state


def restore(state: RngState, device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type != "cpu" and device.type in state:
        module = torch.get_device_module(device)
        module.set_rng_state(state[device.type], device)
        # A bundle may be from a larger machine.
        for index in state.get("others", {}).keys() & _others(device):
            module.set_rng_state(state["others"][index], index)


def _others(device: torch.device) -> set[int]:
    """`DataParallel` and a model that is split over GPUs draw on these too. Reading a stream starts no device."""
    return set(range(torch.get_device_module(device).device_count())) - {device.index or 0}


def seed(key: str, device: torch.device, only_torch: bool = False) -> None:
    """Start the streams afresh, from any text."""
    number = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])
    torch.default_generator.manual_seed(number)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)
    if not only_torch:
        random.seed(number)
        np.random.seed(number % 2**32)


def has_moved(since: RngState, device: torch.device) -> bool:
    """Whether torch has drawn random numbers for `device`."""
    return not torch.equal(since[device.type], capture(device)[device.type])


@contextmanager
def forked(device: torch.device) -> Iterator[None]:
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)
