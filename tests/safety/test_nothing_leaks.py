"""Data, the text of exceptions and secrets reach no place that gets published."""

import subprocess
import sys

import pytest
import torch
import wandb
import yaml
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from lightning import Callback

from guardtrain import DivergenceProbe, Fault, Remedies, default_guards
from guardtrain.errors import InputError
from guardtrain.records.event import Event
from guardtrain.records.folder import RunFolder
from guardtrain.records.secrets import redacted, redacted_override
from guardtrain.trainer.export import export
from guardtrain.trainer.replay import replay_bundle
from tests.support.cli import COMMAND, QUICK, guardtrain, summary
from tests.support.loops import Net, Run, hf_trainer
from tests.support.wandb_file import WandbFile

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
PATIENT = "patient-4711"


def holding(text, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if text.encode() in path.read_bytes())


class Telling(Net):
    def loss(self, output, y):
        if output.isnan().any():
            raise ValueError(f"No score for {PATIENT}")
        return super().loss(output, y)


def telling_guards():
    def reference(live):
        raise RuntimeError(f"No reference for {PATIENT}")

    fault = Fault(target="activation", where="last", step=2, until=2, lasting=True)
    return [fault, *default_guards(DivergenceProbe("blocks.0", reference), Remedies(reach=1))]


def test_the_hub_gets_the_records_and_no_bundle_snapshot_or_text_of_an_exception(tmp_path, monkeypatch):
    uploaded = set()

    def upload_folder(self, *, folder_path, ignore_patterns, **_):
        names = [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()]
        uploaded.update(filter_repo_objects(names, ignore_patterns=ignore_patterns))

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    for _ in range(2):
        run = Run(telling_guards(), steps=4, model=Telling(), root=tmp_path)
        trainer = hf_trainer(run)
        trainer.hub_model_id, trainer.push_in_progress = "me/model", None
        monkeypatch.setattr(trainer, "create_model_card", lambda **_: None)
        run.model.before_loss = trainer.push_to_hub  # in the middle of the run too
        trainer.train()
    assert uploaded == {
        "events.jsonl",
        "metrics.jsonl",
        "summary.json",
        "model.safetensors",
        "training_args.bin",
    }
    assert holding(PATIENT, tmp_path) == ["incident.json"] * 2
    assert "RuntimeError at test_nothing_leaks.py" in summary(tmp_path)["watch_failures"][0]


def test_wandb_gets_no_text_of_an_exception_although_it_records_the_console(tmp_path):
    (tmp_path / "cloud").mkdir()
    with wandb.init(dir=tmp_path / "cloud", mode="offline", settings=wandb.Settings(silent=True)):
        print("The console is recorded", file=sys.stderr)
        Run(telling_guards(), steps=4, model=Telling(), root=tmp_path / "run").under("plain")
    assert (
        holding("The console is recorded", tmp_path / "cloud") and holding(PATIENT, tmp_path / "cloud") == []
    )
    assert "The forward pass raised ValueError." in WandbFile(tmp_path / "cloud").table()[0]["message"]
    assert holding(PATIENT, tmp_path / "run") == ["events.jsonl", "incident.json", "summary.json"]


def test_without_wandb_the_console_has_the_text(capsys):
    Run(telling_guards(), steps=4, model=Telling()).under("plain")
    assert f"ValueError: No score for {PATIENT}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "is_secret"),
    [
        *(
            ({name: "text"}, True)
            for name in ("token", "hf_token", "apiKey", "aws_secret_access_key", "password")
        ),
        ({"password": 123456}, True),
        ({"api_key": 123456789012}, True),
        ({"HFTOKEN": "text"}, True),
        ({"max_tokens": 10**9, "special_tokens": ["<s>"]}, False),
        ({"headers": {"Authorization": "Bearer abc"}}, True),
        ({"credentials": {"user": "me"}}, True),
        ({"store": "postgres://me:abc@db/runs"}, True),
        *(
            ({name: "text"}, False)
            for name in ("tokenizer", "pad_token", "sort_key", "keys", "author", "monkey")
        ),
        ({"token": True, "start_token": 2, "url": "https://example.org:80/a@b"}, False),
    ],
)
def test_what_counts_as_a_secret(arguments, is_secret):
    config = {"callbacks": [arguments]}
    assert ("${oc.env:GUARDTRAIN_CALLBACKS_0_" in str(redacted(config))) == is_secret
    assert (redacted(config) == config) != is_secret


@pytest.mark.parametrize(
    ("override", "shown"),
    [
        ("++model.module.token=abc", "++model.module.token=..."),
        ("callbacks=[{_target_:a.B,api_key:abc}]", "callbacks=[{_target_:a.B,api_key:..."),
        ("++model.module.token=${oc.env:HF_TOKEN}", None),
        ("data.tokenizer=bytes", None),
    ],
)
def test_an_override_is_cut_off_at_its_secret(override, shown):
    assert redacted_override(override) == (shown or override)


def gated(token, password, alias, options):
    assert (token, password, alias) == (FROM_ENVIRONMENT, LITERAL, f"Bearer {FROM_ENVIRONMENT}")
    assert options == {"region": DECODED}
    return torch.nn.Sequential(torch.nn.Embedding(256, 8), torch.nn.Linear(8, 256))


FROM_ENVIRONMENT, LITERAL, DECODED = "from-the-environment", "typed-in-clear", "inside-a-dictionary"
GATED = (
    *QUICK,
    *("recipe=native_llama", "trainer.strategy=single", "trainer.max_steps=3", "seed=${oc.env:MY_SEED}"),
    *(
        "model.module._target_=tests.safety.test_nothing_leaks.gated",
        "++model.module.token=${oc.env:MY_TOKEN}",
    ),
    *(f"++model.module.password={LITERAL}", "++model.module.alias='Bearer ${model.module.token}'"),
    "++model.module.options='${oc.decode:${oc.env:MY_OPTIONS}}'",
    "faults=[{target:activation,where:model.1,step:1,until:1,lasting:true}]",
)


def test_secrets_are_stored_as_references_from_which_each_command_gets_them_back(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", FROM_ENVIRONMENT)
    monkeypatch.setenv("MY_SEED", "7")
    monkeypatch.setenv("MY_OPTIONS", f"{{region: {DECODED}}}")
    # The second job is invalid, and its config is stored all the same.
    sweep = ("-m", *GATED, "wandb.mode=offline", "trainer.val_batches=1,0", f"hydra.sweep.dir={tmp_path}")
    done = guardtrain(*(word for word in sweep if word != "trainer.val_batches=1"), code=2)
    for secret in (FROM_ENVIRONMENT, LITERAL, DECODED):
        assert holding(secret, tmp_path) == [] and secret not in done.stdout + done.stderr
    run = tmp_path / "0"
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert stored["seed"] == 7 and stored["model"] == WandbFile(run).config["model"]
    assert stored["model"]["module"]["alias"] == "Bearer ${oc.env:MY_TOKEN}"

    resumed = guardtrain(*GATED, f"output_dir={run}", "trainer.max_steps=4").stdout
    assert "Resuming from step 3, with trainer.max_steps=4 (was 3)." in resumed

    with pytest.raises(InputError, match="Set the variable GUARDTRAIN_MODEL_MODULE_PASSWORD"):
        replay_bundle(run / "incidents/1", [], trust=True)
    monkeypatch.setenv("GUARDTRAIN_MODEL_MODULE_PASSWORD", LITERAL)
    monkeypatch.setenv("GUARDTRAIN_MODEL_MODULE_OPTIONS_REGION", DECODED)
    recorded, replayed = replay_bundle(run / "incidents/1", [], trust=True)
    assert replayed["where"] == recorded["where"]
    export(run, run / "export", trust=True)
    assert holding(FROM_ENVIRONMENT, tmp_path) == holding(LITERAL, tmp_path) == []


def test_a_hidden_value_that_changes_is_a_changed_setting_unless_it_is_a_token(tmp_path, monkeypatch):
    def again(pooling="mean", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        arguments = (
            f"pool_key:{pooling},token:'${{oc.env:MY_TOKEN}}',kind:'${{oc.env:KIND}}${{oc.env:EMPTY}}'"
        )
        callback = f"callbacks=[{{_target_:{__name__}.TakesAnything,{arguments}}}]"
        job = (*QUICK, "recipe=native_llama", "trainer.max_steps=1", callback, f"output_dir={tmp_path}")
        return subprocess.run([*COMMAND, *job], capture_output=True, text=True)

    assert again(MY_TOKEN="an unclosed ${brace", KIND="a", EMPTY="").returncode == 0
    assert "nothing is trained" in again(MY_TOKEN="replaced").stdout
    refusal = again("max", KIND="b").stderr
    assert "another value of callbacks.0.pool_key, another value of callbacks.0.kind" in refusal


class TakesAnything(Callback):
    def __init__(self, **_):
        pass


def test_an_earlier_releases_events_lose_their_quotations_in_a_folder_that_is_published(tmp_path):
    raised = f"ValueError: No score for {PATIENT}."
    event = Event(
        step=0, kind="nonfinite", message=f"The forward pass raised {raised}", details={"exception": raised}
    )
    RunFolder(tmp_path).events.append(event.record())
    with pytest.warns(UserWarning, match="_run-2"):
        Run(default_guards(), steps=1, root=tmp_path).under("transformers")
    assert holding(PATIENT, tmp_path) == ["_events.jsonl"]


def test_an_error_that_lists_the_arguments_leaves_out_the_secrets(tmp_path):
    job = (*QUICK, "recipe=native_llama", "callbacks=[{_target_:lightning.Callback,api_key:short}]")
    error = guardtrain(*job, cwd=tmp_path, code=2).stderr
    assert "api_key=..." in error and "short" not in error
