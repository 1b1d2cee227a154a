"""A copy of this rank's weights, their averages, optimizer state and buffers in host memory."""

import math
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from guardtrain.compat import pytorch
from guardtrain.core import outlines
from guardtrain.core.averages import Key, Moments, averages_in
from guardtrain.core.state import Part, State
from guardtrain.hardware import pinned_bytes
from guardtrain.numerics.buffers import Saved
from guardtrain.numerics.norms import ABSURD, checksums, floats, is_alike, is_asynchronous, peak
from guardtrain.numerics.shards import local, reshard


def host_bytes(tensor: Tensor, is_pinned: bool) -> int:
    size = tensor.numel() * tensor.element_size()  # a sparse weight has no `nbytes`
    return pinned_bytes(size) if is_pinned else size


def _badness(tensor: Tensor) -> tuple[bool, bool]:
    value = peak(tensor)
    return math.isnan(value), not abs(value) < ABSURD


class Contents(NamedTuple):
    """The live tensors that a snapshot copies: the weights, the optimizers' state, averages and saved buffers."""

    tensors: list[Tensor]
    optimizers: outlines.Outlines
    averages: dict[Key, int]
    """The place of each in `tensors`."""
    shared: dict[int, Tensor]
    """By place, the copies that all snapshots share."""

    @classmethod
    def of(cls, state: State) -> Self:
        tensors = [local(parameter) for parameter in state.model.parameters.values()]
        optimizers = outlines.take(state, tensors)
        averages = averages_in(state.callbacks(), state)
        places = {key: place for place, key in enumerate(averages, len(tensors))}
        buffers = [saved.value for saved in state.buffers.saved.values()]
        return cls([*tensors, *averages.values(), *buffers], optimizers, places, shared={})

    def host_bytes(self, without: Collection[int]) -> int:
        own = [tensor for place, tensor in enumerate(self.tensors) if place not in without]
        return sum(host_bytes(t, not t.is_cpu and is_asynchronous(t.device)) for t in own)


class Frozen:
    """One copy of each weight that does not change, for all snapshots.

    A weight without a gradient may still change, as a teacher's does. Once its checksum has, each snapshot copies it.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._seen = WeakIdKeyDictionary()
        """For each weight, its first checksum and its copy. Either may be None."""

    def find(self) -> dict[int, Tensor]:
        """Those that are as they were at first, by their place among the weights."""
        weights = {i: w for i, w in enumerate(self._state.model.parameters.values()) if not w.requires_grad}
        found = {}
        for (place, weight), now in zip(
            weights.items(), checksums(map(local, weights.values())), strict=True
        ):
            if self._seen.setdefault(weight, [now, None])[0] != now:
                self._seen[weight] = [None, None]
            elif now is not None:
                found[place] = weight
        return found

    def copy_of(self, weight: Tensor) -> Tensor:
        entry = self._seen[weight]
        if entry[1] is None:
            entry[1] = local(weight).detach().to("cpu", copy=True)
        return entry[1]


class Snapshot:
    """One slot. Its memory is allocated once, and again only if the state changes shape."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._host: list[Tensor] = []
        self._spare: list[Tensor] = []
        self._parameters: list[Tensor] = []
        self._optimizers: outlines.Outlines = {}
        self._saved_buffers: dict[str, Saved] = {}
        self._averages: dict[Key, int] = {}
        self._moments: Moments | None = None
        self._shared: Collection[int] = ()
        self._stream: torch.cuda.Stream | None = None
        self.fetched: dict[int, tuple[int, int]] = {}
        """By place, the address and the version of each tensor that `fetch` has copied in this step."""
        self.readers: list[Future[bool]] = []
        """Threads that write it to disk. It is not changed before they are done."""

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._host, *self._spare]

    def reserve(self, contents: Contents) -> None:
        """Allocate what the next copy will need, and touch its pages so that the memory is really there."""
        if not self._parameters:
            self._host = self._memory_for(contents)
        elif len(contents.tensors) > len(self._host):
            self._spare = self._memory_for(contents)

    @torch.no_grad()
    def fetch(self, contents: Contents) -> None:
        """Begin the next `take` early, on a stream of its own, so that the step's passes hide the copy.

        It gives up what the slot holds. Only what an optimizer updates is fetched, since passes may write to the rest.
        """
        wait(self.readers)
        state, tensors, hosts = self._state, contents.tensors, self._spare or self._host
        weights = list(state.model.parameters.values())
        updated = [place for place, weight in enumerate(weights) if weight.requires_grad]
        updated += range(len(weights), len(tensors) - len(contents.averages) - len(state.buffers.saved))
        self._stream = self._stream or torch.cuda.Stream(state.device)
        self._stream.wait_stream(torch.cuda.current_stream(state.device))
        with torch.cuda.stream(self._stream):
            for place in (each for each in updated if each < len(hosts) and each not in self._shared):
                tensor = tensors[place]
                if tensor.is_cuda and tensor.device == state.device and is_alike(hosts[place], tensor):
                    hosts[place].copy_(tensor, non_blocking=True)
                    self.fetched[place] = tensor.data_ptr(), pytorch.version(tensor)

    @torch.no_grad()
    def take(self, contents: Contents) -> None:
        """Copy the state, with the buffers as they were last saved.

        On a GPU the host does not wait for the copies, and the update that follows cannot overtake them.
        """
        wait(self.readers)
        tensors, self._optimizers, self._averages, shared = contents
        copies = {key: tensors[place] for key, place in self._averages.items()}
        self._moments = Moments(self._state, copies) if copies else None
        self._parameters = list(self._state.model.parameters.values())
        self._saved_buffers = {}
        self._host, self._spare = self._memory_for(contents), []
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        fetched, self.fetched = self.fetched, {}
        own = [
            place
            for place, tensor in enumerate(tensors)
            if place not in shared
            and not (place in fetched and fetched[place] == (tensor.data_ptr(), pytorch.version(tensor)))
        ]
        pytorch.foreach_copy(
            [self._host[i] for i in own], [tensors[i] for i in own], is_asynchronous(self._state.device)
        )
        saved = self._state.buffers.saved
        values = self._host[len(self._host) - len(saved) :]
        self._saved_buffers = {n: Saved(v, s.source) for (n, s), v in zip(saved.items(), values, strict=True)}

    def after_step(self) -> None:
        if self._moments:
            self._moments.add()

    @torch.no_grad()
    def restore(self) -> set[Key]:
        """Hyperparameters are left as they are: the learning-rate schedule only goes forward.

        So is a weight or an optimizer that is newer than the copy. Returns the averages that it has put back.
        """
        for parameter, host in self.weights():
            pytorch.put_back(local(parameter), host, is_asynchronous(parameter.device))
        restored = set(self._restore_averages(self._moments) if self._moments else ())
        outlines.restore(self._state, self._optimizers, self._host)
        self._state.buffers.restore(self._saved_buffers)
        for stack in self._state.stacks:
            stack.drop_gathered_weights()
        return restored

    def _restore_averages(self, moments: Moments) -> list[Key]:
        then, restored = {key: self._host[place] for key, place in self._averages.items()}, []
        for callback in self._state.callbacks():
            now = averages_in([callback], self._state)
            now = {key: each for key, each in now.items() if key in then and is_alike(each, then[key])}
            for key, average in moments.averages(now, then).items():
                pytorch.put_back(average, then[key], is_asynchronous(average.device))
                restored.append(key)
        return restored

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each live weight with the copy of this rank's part."""
        pairs = zip(self._parameters, self._host, strict=False)
        return ((weight, host) for weight, host in pairs if local(weight).shape == host.shape)

    def spoiled_since(self) -> list[Part]:
        """The frozen weights and buffers that hold worse values now than they did here. A mask holds the same."""
        state, copies = self._state, {id(weight): host for weight, host in self.weights()}
        pairs = [(part, copies.get(id(part.tensor))) for part in state.parts("frozen")]
        pairs += [
            (Part(name, now.value), self._saved_buffers[name].value)
            for name, now in state.buffers.saved.items()
            if name in self._saved_buffers
        ]
        return [
            now
            for now, then in pairs
            if then is not None and floats(then) and _badness(local(now.tensor)) > _badness(then)
        ]

    @contextmanager
    def swapped_in(self, everything: bool) -> Iterator[None]:
        """For a while, exchange each weight that has a gradient with its copy. That takes no second copy.

        With `everything`, reruns also get the other weights and the buffers.
        """
        state, buffers = self._state, self._state.buffers.saved
        pairs = [(w, host) for w, host in self.weights() if everything or w.grad is not None]

        def swap(pairs: list[tuple[Tensor, Tensor]]) -> None:
            reshard(state.model.module)
            for weight, host in pairs:
                live = local(weight).data
                now = live.to("cpu", copy=True)
                live.copy_(host)
                host.copy_(now)

        swap(pairs)
        state.buffers.saved = self._saved_buffers if everything else buffers
        try:
            yield
        finally:
            state.buffers.saved = buffers
            swap(pairs[::-1])  # in case two weights share their memory

    def export(self) -> dict[str, Any]:
        """In containers that another process can load without running code. Without a copy, it is the live state."""
        state = self._state
        tensors, optimizers, averages = (
            (self._host, self._optimizers, self._averages) if self._parameters else Contents.of(state)[:3]
        )
        return {
            "weights": list(state.model.parameters),
            "buffers": list(state.buffers.saved),
            "layouts": outlines.encode(list(optimizers.values()), state.names),
            "tensors": [
                torch.zeros(0) if i in averages.values() else t.detach() for i, t in enumerate(tensors)
            ],
        }

    def adopt(self, exported: dict[str, Any]) -> Self:
        """Hold the tensors of an `export`, wherever they are."""
        state = self._state
        weights, live = state.model.parameters, state.buffers.live()
        self._host = exported["tensors"]
        self._parameters = [weights.get(name, torch.zeros(0)) for name in exported["weights"]]
        held = {id(weight) for weight, _ in self.weights()}
        if any(id(part.tensor) not in held for part in state.parts("weights")):
            raise ValueError("it holds other weights than the model has now")
        saved = outlines.decode(exported["layouts"], weights)
        self._optimizers = dict(zip(state.all_optimizers, saved, strict=True))
        buffers = zip(reversed(exported["buffers"]), reversed(self._host), strict=False)
        self._saved_buffers = {n: Saved(v, weakref.ref(live[n])) for n, v in buffers if n in live}
        return self

    def _memory_for(self, contents: Contents) -> list[Tensor]:
        """An optimizer's state may grow, as rare weights get their first gradient. The memory that fits is kept."""
        old = [
            None if place in self._shared else host for place, host in enumerate(self._spare or self._host)
        ]
        self._shared = {*contents.shared}

        def memory(place: int, tensor: Tensor) -> Tensor:
            if place in contents.shared:
                return contents.shared[place]
            if place < len(old) and (host := old[place]) is not None and is_alike(host, tensor):
                return host
            return torch.zeros_like(tensor, device="cpu", pin_memory=is_asynchronous(tensor.device))

        return [memory(*each) for each in enumerate(contents.tensors)]
