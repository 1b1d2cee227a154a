"""The checks of `guardtrain audit` that only a run shows. They look at its first steps, and change nothing."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.compat import pytorch
from guardtrain.core.layout import Checksum, checksums
from guardtrain.core.optimizers import held_by
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import plain_name
from guardtrain.numerics.norms import is_dense, is_opaque, norms, sample
from guardtrain.numerics.trees import tensors_in
from guardtrain.records.audit import CannotTell, Finding
from guardtrain.records.mistake import some

_CPU = torch.device("cpu")


def _fingerprints(batch: Any) -> list[int]:
    """Of its tensors that hold more than a few different values. Masks and labels are often equal by chance."""
    excerpts = [sample(shards.local(x)) for x in tensors_in(batch) if is_dense(x) and not x.is_complex()]
    return [hash(tuple(x.tolist())) if len(x.unique()) > 2 and len(x) > 8 else 0 for x in excerpts]


class FirstSteps:
    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.with_gradient: set[str] = set()
        self.checks: dict[str, Callable[[], Finding | None]] = {
            "same data": self._same_data,
            "workers": self._workers,
            "replicas": self._replicas,
            "old gradients": self._old_gradients,
        }
        self._names: dict[Tensor, str] = {}
        self._ranks, self._data = 1, list[tuple[int, ...]]()
        self._gradients: dict[Any, Checksum] = {}
        self._first_gradients: list[dict[str, Checksum]] = []
        self._values: list[list[dict[str, Checksum]]] = []
        """For each update, each rank's weights before it."""
        self._applied: set[Tensor] = set()
        """The weights whose gradients the last update has used, and that have not been seen cleared since."""
        self._reused: set[Tensor] = set()
        self._loader: Iterator[Any] = iter(())
        self._workers_count, self._loaded = 0, list[list[int]]()

    # What the script does

    def _with_gradients(self) -> set[Tensor]:
        weights = [w for w in held_by(self.optimizers) if w.grad is not None]
        sizes = norms([shards.local(w.grad) for w in weights], _CPU).tolist()  # type: ignore[arg-type]
        return {weight for weight, size in zip(weights, sizes, strict=True) if size}

    def before_backward(self) -> bool:
        """Whether all gradients are clear."""
        left = self._with_gradients()
        self._applied &= left
        return not left and bool(self._gradients)

    def after_backward(self) -> None:
        weights = self._with_gradients()
        self.with_gradient |= {self._names[weight] for weight in weights if weight in self._names}
        # Before the script clips them, which is where copies are often treated differently.
        self._gradients = dict.fromkeys(weights) | checksums({w: w.grad for w in weights}, _CPU)  # type: ignore[misc]

    def begin(self, model: nn.Module, outermost: nn.Module, batches: Sequence[Any]) -> None:
        self._names = {
            weight: plain_name(name) for name, weight in model.named_parameters() if not is_opaque(weight)
        }
        self._ranks = pytorch.data_parallel_ranks(outermost)
        self._data = shards.gather(tuple(_fingerprints(batches)))
        self._first_gradients = shards.gather(
            {name: self._gradients.get(w) for w, name in self._names.items()}
        )

    def before_update(self, optimizer: Any) -> None:
        self._reused, self._applied = self._applied, self._with_gradients() & set(held_by([optimizer]))
        # A shard differs from rank to rank by design, and so does an expert, which its library marks.
        whole = {
            n: w
            for w, n in self._names.items()
            if shards.shard_count(w) == 1 and getattr(w, "allreduce", True)
        }
        self._values.append(shards.gather(checksums(whole, _CPU)))

    def loaded(self, loader: Iterator[Any], workers: int, batch: Any) -> None:
        if workers > 1 and torch.is_grad_enabled():
            if loader is not self._loader and (not self._values or not self._loaded):
                self._loader, self._workers_count, self._loaded = loader, workers, []
            if loader is self._loader and len(self._loaded) <= workers:
                self._loaded.append(_fingerprints(batch))

    def load_more(self) -> None:
        """Until the first worker has had a second turn. It takes batches from the script, which must not go on."""
        with torch.enable_grad():
            list(islice(self._loader, max(self._workers_count + 1 - len(self._loaded), 0)))

    # The checks

    def _equal_at_first(self) -> tuple[list[str], bool]:
        """The weights that have begun equal on all ranks, and whether that is all of them."""
        if shards.world_size() == 1:
            raise CannotTell("there is one rank")
        names = self._values[0][0]
        equal = [name for name in names if _agree(self._values[0], name)]
        return equal, bool(names) and len(equal) == len(names)

    def _same_data(self) -> Finding | None:
        are_replicas = self._equal_at_first()[1]
        ranks = self._ranks if self._ranks > 1 or not are_replicas else shards.world_size()
        if ranks == 1 or not any(self._data[0]):
            raise CannotTell("the ranks are not seen to divide a batch between them")
        if len(set(self._data)) >= ranks:
            return None
        return Finding(
            None,
            "Several ranks train on the same batches, so the others add nothing. Split the data with a "
            "DistributedSampler, or add the rank to the data's seed.",
        )

    def _replicas(self) -> Finding | None:
        """Slices of a constant begin equal too, and their gradients tell them from copies."""
        equal, are_replicas = self._equal_at_first()
        copies = [name for name in equal if are_replicas or _agree(self._first_gradients, name)]
        if not copies:
            raise CannotTell("the ranks hold no copies of a weight")
        apart = [name for name in copies if not _agree(self._values[-1], name)]
        if not apart:
            return None
        if _agree(self._first_gradients, apart[0]):
            cause = "Their gradients were equal, so look at the clipping and at the optimizer's settings."
        else:
            cause = "Their gradients are not averaged. Call DDP's wrapper and not its module, and wrap the model last."
        return Finding(apart[0], f"The ranks' copies of {some(apart)} differ after an update. {cause}")

    def _old_gradients(self) -> Finding | None:
        if self._applied.isdisjoint(self._names):
            raise CannotTell("the optimizer keeps its gradients out of sight")
        names = [name for weight, name in self._names.items() if weight in self._reused]
        if not names:
            return None
        return Finding(
            names[0],
            f"The gradients of {some(names)} are never cleared, so each update uses the sum of all so far. Call "
            "optimizer.zero_grad() once in each step.",
        )

    def _workers(self) -> Finding | None:
        """Workers take turns. A tensor that all batches share, such as their positions, is no data."""
        if len(self._loaded) <= self._workers_count or not self._loaded:
            raise CannotTell("no DataLoader has several workers and enough batches")
        if not any(a == b != c and a for a, b, c in zip(*self._loaded[:2], self._loaded[-1], strict=False)):
            return None
        return Finding(
            None,
            "The DataLoader's workers give the same batches. Split an IterableDataset by get_worker_info(), and give "
            "each worker its own seed for any generator that the dataset holds.",
        )


def _agree(ranks: Sequence[dict[str, Checksum]], name: str) -> bool:
    return len({each.get(name) for each in ranks}) == 1
