"""What the diagnosis and a replay make of a finding that is the user's own."""

import warnings

import pytest

import guardtrain
from benchmarks.harness import TINY, run
from guardtrain import Fault, default_guards
from guardtrain.trainer.replay import replay_bundle
from tests.support.toy import Toy, fit


class StepNine(guardtrain.Detector):
    def __init__(self, where=None):
        self.where = where

    def check(self, measurement):
        if measurement.step == 9:
            return guardtrain.Finding("It is step nine", where=self.where)


@pytest.mark.parametrize(("given", "named"), [(None, "blocks.1"), ("last.weight", "last.weight")])
def test_the_hooks_name_a_block_only_if_the_finding_names_nothing(given, named):
    jump = Fault(target="activation", where="blocks.1", kind="scale", factor=30, step=9)
    event = fit(Toy(), [jump, *default_guards(StepNine(given))]).events[0]
    assert (event["step"], event["where"]) == (9, named) and event["message"].startswith("It is step nine")


@pytest.mark.filterwarnings("error:A detector of your own")
def test_the_printed_call_reproduces_it_and_one_without_the_detector_warns():
    (event,) = fit(Toy(), default_guards(StepNine())).events
    again = eval(event["replay"], {"guardtrain": guardtrain, "module": Toy(), "StepNine": StepNine})
    assert again["message"].startswith("It is step nine")
    with pytest.warns(UserWarning, match="lacks StepNine"):
        assert guardtrain.replay(event["bundle"], Toy()) is None


def test_a_nan_needs_no_detector_of_theirs():
    fault = Fault(target="weight", where="last", step=4)
    (event,) = fit(Toy(), [fault, *default_guards(StepNine())], max_steps=6).events
    with warnings.catch_warnings(record=True) as said:
        assert guardtrain.replay(event["bundle"], Toy())["kind"] == "nonfinite"
    assert "callbacks" not in event["replay"] and not any("StepNine" in str(each.message) for each in said)


def test_the_command_takes_the_detector_as_the_run_did():
    detector = "guards.extra=[{_target_:tests.guards.test_own_detectors.StepNine}]"
    result = run(*TINY, "recipe=native_llama", "trainer.max_steps=10", "trainer.val_batches=1", detector)
    bundle = result.folder.incidents / "9"
    with pytest.warns(UserWarning, match="lacks StepNine.*guards.extra"):
        assert replay_bundle(bundle, [], trust=False)[1] is None
    assert replay_bundle(bundle, [detector], trust=False)[1]["message"].startswith("It is step nine")
