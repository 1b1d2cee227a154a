"""The two promises to users: what they stored opens, and what they wrote against a release still runs."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import guardtrain
from benchmarks.harness import compose
from guardtrain.cli.commands import run_command
from guardtrain.records.folder import RunFolder
from guardtrain.records.settings import settings_of
from guardtrain.trainer.config import parse
from guardtrain.trainer.data.store import open_store
from tests.release import remedied
from tests.release.write_fixtures import JOB, TEXT, Regression, fit_regression
from tests.support import cli
from tests.support.toy import Block, Toy, fit, read_lines

STORED = Path(__file__).with_name("format_1")
EXPECTED = yaml.safe_load((STORED / "expected.yaml").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return Path()


def test_the_run_resumes_from_its_checkpoint_and_keeps_its_records(stored):
    before = cli.events(stored / "run")
    cli.guardtrain(*JOB)
    summary = cli.summary(stored / "run")
    assert (summary["resumed_from_step"], summary["steps"], summary["rollbacks"]) == (4, 8, 1)
    assert summary["val_loss"] == pytest.approx(EXPECTED["val_loss"], rel=1e-5)
    assert cli.events(stored / "run") == before
    assert {open_store(store).tobytes() for store in stored.glob("store/*/")} == {TEXT.encode()}


@pytest.fixture
def with_remedies(tmp_path, monkeypatch):
    """The values with which that release ended each run, had it not been stopped."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("format_1_remedied"), tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def assert_it_went_on(folder, events, remedy):
    summary = cli.summary(folder)
    assert (summary["steps"], summary["skips"], summary["health"]) == (remedied.STEPS, 1, "recovered")
    assert [each["name"] for each in summary["remedies"]] == [remedy] and "watch_failures" not in summary
    assert cli.events(folder) == events
    assert [row["step"] for row in RunFolder(folder).metrics if "train/loss" in row] == list(
        range(remedied.STEPS)
    )
    assert run_command(["report", str(folder)]) == 0


@pytest.mark.parametrize("loop", remedied.LOOPS)
def test_a_run_in_each_loop_resumes_with_its_remedy_in_its_own_folder(loop, with_remedies):
    before = cli.events(Path(loop))
    if loop == "huggingface":  # its Trainer would upload the bundles from where that release put them
        before = json.loads(json.dumps(before).replace("/incidents/", "/_incidents/"))
    model = remedied.LOOPS[loop](remedied.STEPS, resume=True)
    assert remedied.weights_of(model) == pytest.approx(with_remedies[loop], abs=1e-3)
    assert_it_went_on(Path(loop), before, "fp32:blocks.*")
    assert guardtrain.replay(before[-1]["bundle"], remedied.Module())["phase"] == "data"


def test_a_run_of_the_trainer_resumes_with_its_remedy(with_remedies, capsys):
    for command in ("export trainer", "replay trainer/incidents/0"):
        assert run_command(command.split()) == 0
    assert "Reproduced, with the same diagnosis" in capsys.readouterr().out
    before = cli.events(Path("trainer"))
    cli.guardtrain(*remedied.HEALED_JOB)
    assert cli.summary(Path("trainer"))["val_loss"] == pytest.approx(with_remedies["trainer"], rel=1e-3)
    assert_it_went_on(Path("trainer"), before, "fp32:blocks.0.attention")


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("report run", "1 rollback"),
        ("report library", "1 skip"),
        ("compare run library", "Comparison:"),
        ("export run", "Exported"),
        ("replay run/incidents/2", "Reproduced, with the same diagnosis"),
    ],
)
def test_the_commands_open_it(command, says, stored, capsys):
    assert run_command(command.split()) == 0
    assert says in capsys.readouterr().out


def test_the_library_bundle_replays(stored):
    (recorded,) = read_lines(stored / "library/events.jsonl")
    replayed = guardtrain.replay("library/incidents/3", Regression())
    keys = ("step", "kind", "phase", "cause", "samples", "experiments")
    assert [replayed[key] for key in keys] == [recorded[key] for key in keys]


def test_the_lightning_checkpoint_brings_back_budgets_counts_and_history(stored):
    with pytest.raises(guardtrain.GuardHalt, match="budget of 1 skip") as halt:
        fit_regression(steps=10, bad_step=8, ckpt_path="library/last.ckpt")
    assert cli.summary(stored / "library")["skips"] == 1
    assert len(torch.load(halt.value.event["checkpoint"])["callbacks"]["SpikeGuard"]["loss"]) == 7


@pytest.mark.parametrize("name", EXPECTED["names"])
def test_each_name_takes_its_old_arguments_and_needs_no_new_one(name):
    parameters = inspect.signature(getattr(guardtrain, name)).parameters
    now, old = [[p.name, p.kind.name] for p in parameters.values()], EXPECTED["names"][name]
    positional = [each for each in old if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert all(each in now for each in old) and now[: len(positional)] == positional
    assert all(parameters[each[0]].default is not inspect.Parameter.empty for each in now if each not in old)


def test_a_program_that_gives_every_argument_runs():
    class Mine(guardtrain.Detector):
        calls = frozenset()

        def signals(self, pl_module):
            return {"step": float(pl_module.global_step)}

        def check(self, m):
            assert m.grad_norms.keys() == m.weight_norms.keys() and m.grad_norm > 0 and m.loss > 0
            if m.signals["step"] == m.step >= 8 and "adapt" not in self.calls:
                return guardtrain.Finding("Odd", "drift", "pass", "loss", "last", [0], True, {"mine": 1})

        def accept(self, measurement):
            self.calls |= {"accept"}

        def adapt(self):
            self.calls |= {"adapt"}

        def on_train_end(self, trainer, pl_module):
            self.calls |= {"a hook of Lightning's"}

    def reference(live: nn.Module) -> nn.Module:
        return Block()

    given = yaml.safe_load("""
        BlowupGuard: {limit: 1.0e+10, growth: 50}
        Diagnosis: {max_investigations: 2, bundle_budget_gb: 1, upload_bundles: false}
        DivergenceProbe: {modules: [blocks.0], every_n_steps: 4, from_step: 1, mapping: {}, device: cpu,
          threshold: 20, fp32_every_probe: true, matmul: tf32, memory_budget_gb: 1, halt: true}
        DriftGuard: {every_n_steps: 5, attention_logit: 50, lost_updates: 0.9, range_share: 0.5,
          max_elements: 100000}
        Fault: {target: optimizer_state, kind: scale, where: last, step: 5, probability: 1, lasting: false,
          until: 5, rank: 0, factor: 1.0e+30, row: 0, state: exp_avg, seed: 1}
        Recovery: {replay: false, window: 100, max_retries: 5, max_skips: 5, max_rollbacks: 1,
          skips_in_a_row: 1, snapshot_every_n_steps: 4, snapshot_budget_gb: 1}
        SpikeGuard: {loss_rise: 9, grad_norm_rise: 90, spreads: 9, window: 50, warmup: 10}
        GradNormMonitor: {}
        NonFiniteGuard: {}
        ValidationGuard: {}
    """)
    given["DivergenceProbe"] |= {"reference": reference, "audit": lambda module: []}
    for name, arguments in given.items():
        assert arguments.keys() == {each[0] for each in EXPECTED["names"][name]}
    mine, built = Mine(), [getattr(guardtrain, name)(**arguments) for name, arguments in given.items()]
    outcome = fit(Toy(), guardtrain.default_guards(*built, mine))
    assert outcome.actions == [(5, "rollback"), (8, "skip"), (9, "log")] and outcome.events[1]["mine"] == 1
    assert mine.calls == {"accept", "adapt", "a hook of Lightning's"}


@pytest.mark.parametrize("command", EXPECTED["commands"])
def test_each_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        run_command([command, "--help"])
    usage = capsys.readouterr().out
    assert [flag for flag in EXPECTED["commands"][command] if flag not in usage] == []


def test_every_config_key_group_and_recipe_is_still_taken():
    config = yaml.safe_load((STORED / "run/config.yaml").read_text())
    settings = settings_of(config) | {f"wandb.{key}": value for key, value in config["wandb"].items()}
    del settings["format_version"], settings["faults"]
    overrides = [f"{key}={'null' if value is None else value}" for key, value in settings.items()]
    now = parse(compose("recipe=native_llama", *overrides)).model_dump(mode="json")
    assert settings_of(now).items() >= {k: v for k, v in settings.items() if "wandb" not in k}.items()
    for choice in [*EXPECTED["groups"], *(f"recipe={name}" for name in EXPECTED["recipes"])]:
        assert compose(choice)["model"]


def test_the_reference_kernels_keep_their_entry_point():
    from guardtrain.te_reference import install

    assert inspect.signature(install).bind().arguments == {}
