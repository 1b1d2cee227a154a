"""The options of recovery. `core/policy.py` makes the decisions, and `core/incidents.py` carries them out."""

import math
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from guardtrain.core.guard import Guard, options
from guardtrain.core.policy import Policy
from guardtrain.core.snapshots import SnapshotPlan


@options
class Recovery(Guard):
    """Sets what may be done about a bad step, and how often.

    When a guard finds a bad step, the mildest action that can help is taken:

    1. Retry: the step runs again from the same random state. If it passes, nothing is lost.
    2. Skip: its update is left out.
    3. Roll back: weights, optimizer state and buffers return to a snapshot in host memory. This is for state
       that is itself bad, and for steps that keep failing. The data and the schedule go on.
    4. Halt: once the skips or the rollbacks are used up, a checkpoint of sound state is saved, and
       `GuardHalt` is raised.

    Each action is logged as an event. A run with any detector recovers with the defaults below, so you need
    this guard only to change them.

    Example:
        recovery = guardtrain.Recovery(max_skips=100, snapshot_every_n_steps=50)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(recovery)).fit(model, loader)

    Args:
        replay: Whether the guards may run a training step again after it has failed, for retries and
            experiments. Turn it off if the step has side effects that must never repeat, such as stepping an
            environment. A bad step is then skipped without a retry, and its diagnosis says less.
        window: The three budgets count the actions of this many recent steps. The window stands still while
            steps keep failing, so a dead run does halt.
        max_retries: After this many retries in the window, a failing step is skipped without a retry.
        max_skips: After this many skips in the window, the next one is a halt instead.
        max_rollbacks: After this many rollbacks in the window, the next one is a halt instead.
        skips_in_a_row: After this many skips in a row, the next failure is blamed on the weights and rolled
            back, unless its batch is found to be at fault.
        snapshot_every_n_steps: How often the state is copied to host memory. The newest two copies are kept,
            and a first rollback loses about this many steps at most.
        snapshot_budget_gb: The host memory that each rank may use for its two snapshots. By default, the
            ranks of a machine share half of its free memory. A warning says if fewer fit. With none, a
            rollback loads the last checkpoint if the loop can, and halts otherwise.

    Limits:
        - State in a module's plain attributes or in other callbacks is not rolled back, except for an average of
          the weights that a callback keeps.
        - There are no retries in an unedited script, with manual optimisation or LBFGS, or under DeepSpeed.
          Under XLA, findings are only logged. No step runs again that takes a `dataloader_iter`.
        - A rerun gets its own copy of the batch's tensors if they are in containers, dataclasses, namespaces or
          objects with a `to` method. Do not change any others in place.
        - A retry starts from the buffers of the step's start, so it loses what a hook wrote between micro-batches.
          Nothing restores a buffer that is new or has changed shape, or undoes a step's write to a frozen weight.
        - After a skip, Lightning's `on_train_batch_end` gets the outputs of the failed pass.
        - An optimizer that runs its closure twice, as SAM does, takes host memory for a third copy of the state.
        - A rollback undoes what you have loaded into the model since the snapshot. It never changes hyperparameters.
        - After a rollback to a checkpoint, all ranks have one rank's buffers. An optimizer from outside torch also
          gets its saved settings back, except `lr`, `betas`, `eps`, `weight_decay` and `momentum`.
    """

    replay: bool = True
    window: PositiveInt = 300
    max_retries: NonNegativeInt = 60
    max_skips: NonNegativeInt = 30
    max_rollbacks: NonNegativeInt = 5
    skips_in_a_row: PositiveInt = 3
    snapshot_every_n_steps: PositiveInt = 20
    snapshot_budget_gb: NonNegativeFloat | None = None

    needs_recovery = True

    def __post_init__(self) -> None:
        self.spare_bytes = math.inf
        """A cap on the default of `snapshot_budget_gb`, from a trainer that knows what else its run will need."""
        self.forget()

    def forget(self) -> None:
        budgets = {"retry": self.max_retries, "skip": self.max_skips, "rollback": self.max_rollbacks}
        self.policy = Policy(self.window, budgets, self.skips_in_a_row)

    @property
    def snapshot_plan(self) -> SnapshotPlan:
        return SnapshotPlan(self.snapshot_every_n_steps, self.snapshot_budget_gb, self.spare_bytes)

    def bytes_held(self) -> int:
        snapshots = self.run.snapshots if hasattr(self, "run") else None
        return snapshots.bytes_held() if snapshots else 0

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.policy.load_state_dict(state_dict)
