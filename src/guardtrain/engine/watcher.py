"""What a guard is to the engine: a set of hooks, and a narrow context through which it reaches the run."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.compat.patching import inherits
from guardtrain.diagnosis.tracing import Tracer
from guardtrain.engine.archive import ArchivePlan
from guardtrain.engine.findings import Divergence, Finding, Incident
from guardtrain.engine.health import Health
from guardtrain.engine.loop import Purpose
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.state import Model
from guardtrain.parity.pair import WeightMap
from guardtrain.records.event import Event
from guardtrain.shield import Shield


class Log(Protocol):
    def __call__(self, metrics: Mapping[str, float], is_rare: bool = False) -> None: ...


Reference = tuple[nn.Module, WeightMap]
"""A trusted implementation of a module, and the mapping from the module's weights to its own."""


@dataclass(frozen=True)
class Context:
    """All that a guard can do to a run. It looks at the model and reports. Only a remedy changes anything."""

    device: torch.device
    model: Callable[[], Model]
    step: Callable[[], int]
    learning_rate: Callable[[], Any]
    optimizers: Callable[[], Sequence[Optimizer]]
    health: Health
    topics: Container[str]
    """The `topic` of each event of this run, so that two guards need not say the same."""
    probed: dict[str, dict[str, int]]
    """For the summary: in how many steps each probed module was `checked`, and in how many it was `missed`."""
    log: Log
    """Add to this step's metrics. Rare ones go to the loggers at once, whatever their interval."""
    log_validation: Callable[[Mapping[str, float]], None]
    report: Callable[[Event], None]
    """All ranks call this with the same event."""
    halt: Callable[[Event], None]
    """Like `report`, and then end the run before this step's update."""
    notice: Callable[[str], None]
    """Tell the user, once, of a limit on what the guards can do."""
    shield: Shield
    reference_of: Callable[[str, nn.Module], Reference | None]


class Experiments(Protocol):
    """Runs a failed step again. All ranks call these together."""

    can_replay: bool

    def same_batch_passes(self, tracer: Tracer | None = None) -> bool | None:
        """None if the replay itself broke."""

    def try_last_good_batch(self, incident: Incident) -> Incident: ...


@dataclass(frozen=True)
class Earlier:
    """What this step's batch gives with the weights of a snapshot."""

    gain: float
    """How much lower the loss is with them."""
    slope: float
    """The gain that the gradient predicts: its dot product with the weights' change since then."""
    was_pruned: bool
    """Whether weights have become exactly zero since."""


class Trials(Protocol):
    """Asks questions of a step that is about to be applied, and leaves no trace. All ranks call these together."""

    @property
    def batch(self) -> Sequence[Any]:
        """This step's micro-batches, which may be kept. There are none if replays are off."""

    def run(
        self,
        batch: Sequence[Any],
        nudged: Sequence[Tensor] = (),
        inside: AbstractContextManager[Any] | None = None,
    ) -> Measurement | None:
        """Run micro-batches, with some weights `nudged` by noise or `inside` a torch mode. None if that broke."""

    def hold(self, step: int | None) -> None:
        """Keep a snapshot from before `step`, until this is called with None."""

    def can_go_back(self, step: int, from_disk: bool = False) -> bool:
        """Whether there is a snapshot or a checkpoint from before `step`. Those on disk are only for remedies."""

    def earlier(
        self, step: int, measurement: Measurement, everything: bool, from_disk: bool = False
    ) -> Earlier | None:
        """Try this step on the trained weights, or `everything`, from before `step`. None if that cannot be done."""


class RemedyTrials(Protocol):
    """Runs a failed step with whatever remedies are in force at the moment. All ranks call these together."""

    @property
    def can_replay(self) -> bool: ...

    def can_go_back(self) -> bool: ...

    def run_step(self, keep: bool = False) -> Measurement | None:
        """None if it fails. With `keep`, its gradients and logged values are meant to be the step's."""

    def run_last_good_batch(self) -> float | None:
        """Its loss, which is infinite if it fails. None if no step has been good yet."""

    def examine(self) -> Incident | None:
        """Find out anew what is wrong with the step, if anything."""

    def passes_on_earlier_weights(self) -> bool: ...


class BundleWriter(Protocol):
    def __call__(self, budget: float, notes: Mapping[str, Any]) -> dict[str, Any]:
        """Write the incident's bundle, with `notes` in its manifest. Returns the fields for its event."""


@dataclass(frozen=True)
class ValidationBatch:
    index: int
    dataloader: int
    again: Callable[[], AbstractContextManager[tuple[Any, Callable[[], Mapping[str, Any]]]]] | None
    """Gives the batch, and a function that runs it again with no trace. None if replays are off."""


class Watcher:
    """The engine calls these hooks on all ranks together. One that raises is reported, and training goes on."""

    needs_recovery = False
    archive: ArchivePlan | None = None
    """Asks for snapshots on disk."""
    run: Context

    def signals(self, pl_module: Any) -> Mapping[str, Tensor | float]:
        """Scalars to add to the step's measurement, which holds their means over the ranks."""
        return {}

    @contextmanager
    def joined(self, context: Context) -> Iterator[None]:
        self.run = context
        with self.attached():
            yield

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Surrounds the whole run, from when the model is on its device. Raise here to refuse a set-up."""
        yield

    def model_changed(self) -> None:
        """The model or the optimizer has gained or lost a part."""

    def watching(self, micro_batch: int, purpose: Purpose) -> AbstractContextManager[None]:
        """Surrounds one micro-batch's forward and backward pass."""
        return nullcontext()

    def before_backward(self, loss: Tensor, purpose: Purpose) -> None:
        """A forward pass has given `loss`, with its graph. It may not talk to other ranks."""

    def saw_bad_values(self) -> bool:
        """Whether this rank's forward pass has met NaN or a new infinity. It may not talk to other ranks."""
        return False

    def gather_evidence(self, incident: Incident) -> Incident:
        """A step has just failed, and nothing has been replayed yet."""
        return incident

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        """The step has run, and has been retried if need be. `incident` is None if it is healthy."""

    def investigate(self, incident: Incident, experiments: Experiments) -> Incident:
        """No retry has cured the incident, and nothing is decided yet."""
        return incident

    def explain_surprise(self, incident: Incident, trials: Trials) -> Incident:
        """An unusual step is about to be logged and applied."""
        return incident

    def review(self, measurement: Measurement, trials: Trials) -> Finding | None:
        """The step has passed the detectors. Return a finding only if the state itself is damaged."""
        return None

    def latest_divergence(self) -> Divergence | None:
        """Whether the latest pass was computed wrongly, although the detectors let it through."""
        return None

    def reference_of(self, name: str, module: nn.Module) -> Reference | None:
        return None

    def find_remedy(self, incident: Incident, halts: bool, remedy_trials: RemedyTrials) -> Incident:
        """Nothing is decided yet. `halts` tells whether the run ends here unless the incident gets a `cure`."""
        return incident

    def after_cure(self, measurement: Measurement) -> None:
        """The step has passed with a remedy, and these results take the place of those that `after_passes` got."""

    def advise(self, incident: Incident, remedy_trials: RemedyTrials) -> str | None:
        """Sentences for the event of a halt."""
        return None

    def conclude(self, incident: Incident, halts: bool, write_bundle: BundleWriter) -> Mapping[str, Any]:
        """The action is chosen, and the state is still the one that failed. Returns fields for the event."""
        return {}

    def find_documents(self, incident: Incident) -> Incident:
        """Its event is about to be built. A watcher that knows the data gives it a `provenance`."""
        return incident

    def rolled_back(self, step: int) -> None:
        """The state is again the one from before `step`."""

    def started_over(self) -> None:
        """A remedy has gone back to before the trouble, perhaps far. Forget the losses seen since then."""

    def after_update(self) -> None:
        """The step is over and recorded, whether its update was applied or not."""

    def after_validation_batch(self, batch: ValidationBatch, results: Mapping[str, Any]) -> None:
        """`results` has what the batch returned and logged, by name."""

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        """A round of validation has ended."""

    def state_dict(self) -> dict[str, Any]:
        return {}


class Detecting(Watcher):
    needs_recovery = True
    checks_state = False
    """Whether `check` also wants the measurements that have no loss or gradients, as before a save."""

    def check(self, measurement: Measurement) -> Finding | None:
        """Judge a step. It is called for replays too, so it must not change the detector."""
        raise NotImplementedError

    def accept(self, measurement: Measurement) -> None:
        """Learn from a step whose update is about to be applied."""

    def rewind(self) -> None:
        """The weights have been replaced, as by those of a snapshot or a checkpoint."""

    def adapt(self) -> None:
        """Forget the old level: a finding with `may_be_new_normal` was just that, or the model has new weights."""


class Watchers:
    """Calls a hook on each watcher that has one, behind the shield."""

    def __init__(self, watchers: Sequence[Watcher], shield: Shield) -> None:
        self.all, self._shield = list(watchers), shield
        self.detectors = [watcher for watcher in watchers if isinstance(watcher, Detecting)]
        self._having: dict[str, list[tuple[str, Any]]] = {}

    def having(self, hook: str) -> list[tuple[str, Any]]:
        """The overrides of a hook, each with its name."""
        if hook not in self._having:
            overriding = (each for each in self.all if not inherits(each, hook, Watcher))
            self._having[hook] = [
                (f"{type(each).__name__}.{hook}", getattr(each, hook)) for each in overriding
            ]
        return self._having[hook]

    def call(self, hook: str, *args: Any) -> list[Any]:
        results = []
        for name, function in self.having(hook):
            with self._shield(name):
                results.append(function(*args))
        return results

    def refine(self, hook: str, incident: Incident, *args: Any) -> Incident:
        """Hand an incident from watcher to watcher."""
        for name, function in self.having(hook):
            with self._shield(name):
                incident = function(incident, *args) or incident
        return incident

    @contextmanager
    def watching(self, micro_batch: int, purpose: Purpose) -> Iterator[None]:
        """The pass inside is the user's, so what it raises goes past the watchers and the shield."""
        entered = []
        for name, function in self.having("watching"):
            with self._shield(name):
                (context := function(micro_batch, purpose)).__enter__()
                entered.append((name, context))
        try:
            yield
        finally:
            for name, context in reversed(entered):
                with self._shield(name):
                    context.__exit__(None, None, None)
