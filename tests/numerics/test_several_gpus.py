"""What differs on a machine with several GPUs, tried with stand-ins for them."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from guardtrain.numerics import rng, shards


def test_the_random_streams_of_all_gpus_go_back_as_data_parallel_needs(monkeypatch):
    streams = {0: "a", 1: "b", 2: "c"}
    gpus = SimpleNamespace(
        device_count=lambda: len(streams),
        get_rng_state=lambda device: streams[getattr(device, "index", device)],
        set_rng_state=lambda state, device: streams.update({getattr(device, "index", device): state}),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: gpus)
    with rng.forked(torch.device("cuda", 0)):
        streams.update({0: "x", 1: "y", 2: "z"})
    assert streams == {0: "a", 1: "b", 2: "c"}

    saved = rng.capture(torch.device("cuda", 2))
    del streams[1], streams[2]
    rng.restore(saved, torch.device("cuda", 0))  # as in a replay on one GPU
    assert streams == {0: "c"}


def test_objects_go_through_the_models_gpu_and_ranks_are_counted_by_their_hosts(monkeypatch):
    current, used = [0], []

    @contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    def all_gather_object(values, value):
        used.append(current[-1])
        values[:] = [value, "another node", value, "another node"]

    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    monkeypatch.setattr(shards.dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(shards, "world_size", lambda: 4)
    monkeypatch.setattr(shards, "_gpu", None)
    shards.gather_on(torch.device("cuda", 3))
    assert (shards.ranks_on_node(), used) == (2, [3])
