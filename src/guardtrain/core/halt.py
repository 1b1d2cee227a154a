"""Ending a run. A halt is asked for during a look, and carried out once the loop has left that step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from guardtrain.core.loop import Checkpoints
from guardtrain.core.recorder import Recorder
from guardtrain.errors import cause_of
from guardtrain.records.event import Event, Kind, pointers


class GuardHalt(RuntimeError):
    """Raised out of the training loop when the guards cannot keep the run healthy.

    By then the model has its last sound weights back, and they have been saved if they passed a check.

    Example:
        try:
            L.Trainer(max_steps=10, callbacks=guardtrain.default_guards()).fit(model, loader)
        except guardtrain.GuardHalt as halt:
            print(halt.event["message"], halt.event.get("checkpoint"))

    Args:
        event: The halt's event, as it stands in `events.jsonl`. It is kept as the attribute `event`. Its
            `checkpoint`, if there is one, says where that state was saved.
    """

    def __init__(self, event: dict[str, Any]) -> None:
        super().__init__(event)
        self.event = event

    def __str__(self) -> str:
        event = self.event
        lines = [f"Halted at step {event['step']}: {event['message']}", event.get("advice"), *pointers(event)]
        return "\n".join(line for line in lines if line and line not in event["message"])


class Halt:
    def __init__(self, recorder: Recorder, checkpoints: Checkpoints, is_sound: Callable[[], bool]) -> None:
        """`is_sound` measures the state. Nothing is saved unless it has just said yes."""
        self._recorder, self._checkpoints, self._is_sound = recorder, checkpoints, is_sound
        self._event: Event | None = None
        self._save = False

    @property
    def is_asked(self) -> bool:
        return self._event is not None

    def ask(self, event: Event, save: bool = True) -> None:
        """Of two requests in one step, the first is only logged."""
        self.call_off()
        self._event, self._save = replace(event, action="halt"), save

    def is_about(self, kind: Kind) -> bool:
        return self._event is not None and self._event.kind == kind

    def add(self, sentence: str = "", **details: Any) -> None:
        if self._event is not None:
            self._event = self._event.noting(sentence, **details)

    def call_off(self) -> None:
        """Only log the request, if there is one."""
        if self._event is not None:
            self._recorder.event(replace(self._event, action="log"))
        self._event = None

    def carry_out(self) -> None:
        if (event := self._event) is None:
            return
        if self._save:
            event = self._with_checkpoint(event)
        self._recorder.event(event)
        self._recorder.finish_step(event.step)
        raise GuardHalt(event.record())

    def _with_checkpoint(self, event: Event) -> Event:
        if not self._is_sound():
            return event.noting("The state is not sound, so it was not saved.")
        try:
            path = str(self._checkpoints.save_now())
        except Exception as error:  # torch reports a full disk as a RuntimeError
            message = f"{event.message} The state could not be saved: {cause_of(error)}."
            details = {"exception": f"{type(error).__name__}: {error}"} | event.details
            return replace(event, message=message, details=details)
        return event.noting(checkpoint=path)
