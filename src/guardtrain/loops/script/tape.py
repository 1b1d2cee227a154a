"""Records how a script gets from a batch to its loss, so that the audit can compute that loss again.

A script has no loss function to call. But its loss is the result of a few calls: of modules, and of torch's
functions on what those return. Each tensor is tied to the call that made it for as long as it lives. So a loss
leads back to exactly the calls that it needs, and whatever else they took is its batch.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from guardtrain.compat import calls, pytorch
from guardtrain.compat.patching import replaced
from guardtrain.numerics.blocks import unwrapped
from guardtrain.numerics.trees import convert_tensors, tensors_in

_numbers = itertools.count()


@dataclass(eq=False)
class _Call:
    function: Callable[..., Any] | None
    """None for a tensor that has come from elsewhere, which is then in `arguments`."""
    arguments: Any
    """With an empty tensor for each real one, so that the call keeps none alive."""
    sources: dict[Tensor, "_Source"] = field(default_factory=dict)
    autocasts: Mapping[str, torch.dtype | None] = field(default_factory=dict)
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    number: int = field(default_factory=_numbers.__next__)


class _Source(NamedTuple):
    call: _Call
    place: int
    """Among the tensors that the call has returned, and after them those that it took."""
    version: int = 0


class Tape(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_busy = False
        """Whether a call is running, whose inner calls are its own matter."""
        self.called: nn.Module | None = None
        self._sources, self._thread = WeakTensorKeyDictionary(), threading.get_ident()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as self._scope:
            self._scope.enter_context(calls.around_modules(self._is_listening, self._call_module))
            self._scope.enter_context(calls.around_functions(self._call_function))
            yield

    def _is_listening(self) -> bool:
        return not self.is_busy and self._thread == threading.get_ident() and not calls.is_being_traced()

    def _call_module(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            if self.called is None:
                self._scope.enter_context(self)
            if self.called is None or next(module.parameters(), None) is not None:
                self.called = module
        # Wrappers talk to other ranks, and under them Lightning turns `forward` into `training_step` for one call.
        is_wrapper = unwrapped(module) is not module and not isinstance(module, pytorch.OptimizedModule)
        if is_wrapper or "lightning" in getattr(vars(module).get("forward"), "__module__", ""):
            return original(module, *args, **kwargs)
        return self._record(module, args, kwargs, torch.is_grad_enabled())

    def _call_function(self, original: Callable[..., Any], kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_listening():
            return original(*args, **kwargs)
        result = self._record(kind.apply, args, kwargs)
        if kind.__module__.startswith("torch.nn.parallel"):  # it only hands its arguments on
            for given, returned in zip(tensors_in(args), tensors_in(result), strict=False):
                self._sources[returned] = self._source(given)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._is_listening() or func in (Tensor.backward, torch.autograd.backward):
            return func(*args, **(kwargs or {}))
        return self._record(func, args, kwargs or {})

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any, is_wanted: bool = False) -> Any:
        with replaced(self, "is_busy", True):
            given = tensors_in((args, kwargs))
            is_wanted |= any(
                self._is_computed(x) or (x.requires_grad and torch.is_grad_enabled()) for x in given
            )
            if not is_wanted:
                return function(*args, **kwargs)
            call, versions = self._describe(function, args, kwargs), list(map(pytorch.version, given))
            result = function(*args, **kwargs)
            returned = tensors_in(result)
            for place, tensor in enumerate(returned):
                if not isinstance(tensor, nn.Parameter):
                    self._sources[tensor] = _Source(call, place)
            for place, (tensor, before) in enumerate(zip(given, versions, strict=True), len(returned)):
                if pytorch.version(tensor) != before and not isinstance(tensor, nn.Parameter):
                    self._note_write(tensor, _Source(call, place))
            return result

    def _note_write(self, tensor: Tensor, source: _Source) -> None:
        """A write to a view changes its base too."""
        self._sources[tensor], base = source, pytorch.base(tensor)
        if base is not tensor and self._is_computed(base):
            self._sources[base] = _Source(self._describe(_first, (base, tensor), {}), 0)

    def _is_computed(self, tensor: Tensor) -> bool:
        return tensor in self._sources and self._sources[tensor].call.function is not None

    def _source(self, tensor: Tensor) -> _Source:
        is_known = tensor in self._sources and self._sources[tensor].version == pytorch.version(tensor)
        if not is_known and not self._is_computed(tensor):
            kept = (
                tensor
                if isinstance(tensor, nn.Parameter)
                else tensor.detach().clone().requires_grad_(tensor.requires_grad)
            )
            self._sources[tensor] = _Source(_Call(None, kept), 0, pytorch.version(tensor))
        return self._sources[tensor]

    def _describe(self, function: Callable[..., Any], args: Any, kwargs: Any) -> _Call:
        call = _Call(function, None)

        def stand_in(tensor: Tensor) -> Tensor:
            call.sources[empty := torch.empty(0)] = self._source(tensor)
            return empty

        call.arguments = convert_tensors((args, kwargs), stand_in)
        kinds = {tensor.device.type for tensor in tensors_in((args, kwargs))} - {"meta"}
        call.autocasts = {
            k: torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in kinds
        }
        return call

    def program(self, loss: Tensor) -> "Program | None":
        return Program(self._sources[loss]) if self._is_computed(loss) else None


def _first(value: Any, _: Any) -> Any:
    return value


class Program:
    """The calls behind one loss."""

    def __init__(self, loss: _Source) -> None:
        needed, waiting = set[_Call](), [loss.call]
        while waiting:
            if (call := waiting.pop()) not in needed:
                needed.add(call)
                waiting += [source.call for source in call.sources.values()]
        self._loss = loss
        ordered = sorted(needed, key=lambda call: call.number)
        self._calls = [call for call in ordered if call.function is not None]
        given = [call for call in ordered if call.function is None]
        self._weights = [call for call in given if isinstance(call.arguments, nn.Parameter)]
        self._inputs = [call for call in given if call not in self._weights]
        self.batch: list[Tensor] = [call.arguments for call in self._inputs]
        self.has_names = any(isinstance(c.function, nn.Module) and c.arguments[1] for c in self._calls)

    def run(self, batch: Sequence[Tensor], weights: Mapping[Any, Tensor]) -> Tensor:
        """`weights` has what takes the place of those that the script has used outside its modules."""
        # Copies, since the script may work in place on what has a gradient.
        results = {
            call: [x.clone() if x.requires_grad else x] for call, x in zip(self._inputs, batch, strict=True)
        }
        results |= {call: [weights.get(call.arguments, call.arguments)] for call in self._weights}
        for call in self._calls:
            assert call.function is not None
            real = {empty: results[source.call][source.place] for empty, source in call.sources.items()}
            args, kwargs = convert_tensors(call.arguments, real.__getitem__)
            with ExitStack() as modes:
                modes.enter_context(torch.set_grad_enabled(call.has_grad))
                for kind, dtype in call.autocasts.items():
                    modes.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
                given = tensors_in((args, kwargs))
                results[call] = tensors_in(call.function(*args, **kwargs)) + given
        return results[self._loss.call][self._loss.place]
