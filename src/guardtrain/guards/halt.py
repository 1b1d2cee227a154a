"""A halt is asked for inside the optimizer's step, and carried out once that step has been left."""

from guardtrain.guards.base import GuardHalt
from guardtrain.guards.recorder import Recorder
from guardtrain.guards.recovery import Checkpoints
from guardtrain.records.event import Event


class Halt:
    def __init__(self, recorder: Recorder, checkpoints: Checkpoints) -> None:
        self._recorder, self._checkpoints = recorder, checkpoints
        self._event: Event | None = None
        self._save = False

    @property
    def is_asked(self) -> bool:
        return self._event is not None

    def ask(self, event: Event, save: bool) -> None:
        """`save` says that the state is healthy. Of two requests in one step, the first is only logged."""
        if self._event is not None:
            self._event.action = "log"
            self._recorder.event(self._event)
        event.action = "halt"
        self._event, self._save = event, save

    def carry_out(self) -> None:
        if (event := self._event) is None:
            return
        if self._save:
            try:
                event.details["checkpoint"] = str(self._checkpoints.save_now())
                event.message += f" Healthy checkpoint: {event.details['checkpoint']}"
            except OSError as error:
                event.message += f" The healthy state could not be saved: {error}"
        self._recorder.event(event)
        self._recorder.finish_step(event.step)
        raise GuardHalt(event.record())
