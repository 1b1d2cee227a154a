"""An incident or a hard batch names the document behind it."""

import json
import random
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist

from benchmarks.harness import TINY, job_for, run
from guardtrain.records.console import print_event
from guardtrain.trainer.data.places import INDEX, Places
from guardtrain.trainer.loader import loaders_for
from guardtrain.trainer.run import train
from tests.support.cli import events, summary
from tests.support.ranks import run_on_ranks
from tests.support.wandb_file import WandbFile

JOB = ("recipe=native_llama", *TINY, "optimizer.lr=0.02", "trainer.val_batches=1", "trainer.precision=fp32")
SINGLE = (*JOB, "trainer.strategy=single", "trainer.max_steps=3", "output_dir=run")
POISONED = "callbacks=[{_target_:tests.trainer.test_documents.Poison}]"
SECRET = "[red]\x1b[2Jsecret~"


class Poison(L.Callback):
    """Makes NaN of the embedding of "~", as a bad document would. The very first batch is spared."""

    def on_train_start(self, trainer, model):
        first = []

        def hook(module, args, output):
            first.extend(args[:1] * module.training * (not first))
            is_spared = not first or torch.equal(first[0], args[0])
            return output if is_spared else torch.where(args[0][..., None] == ord("~"), torch.nan, output)

        model.embed.register_forward_hook(hook)


def write_corpus(folder, bad, files=3, lines=300):
    """Short and easy documents, so that each sequence spans several. Line 7 of the second file is `bad`."""
    folder.mkdir(parents=True)
    for file in range(files):
        texts = [bad if (file, line) == (1, 7) else "ab" * (4 + line % 5) for line in range(1, lines + 1)]
        (folder / f"web-{file}.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts)
        )


def first_meeting(job, seed, byte):
    """The step, micro-batch and rank at which a run with `seed` first has `byte` among its inputs."""
    config = job.config.model_copy(update={"seed": seed})
    inputs = loaders_for(job.model_copy(update={"config": config}))[0].sequences.take(0, 600)[:, :-1]
    step, within = divmod(int((inputs == byte).any(1).argmax()), config.data.batch_size)
    return step, *divmod(within // config.micro_batch_size, config.trainer.world_size)


def planted(root, bad, byte, steps, *overrides):
    """Trains a mix on two ranks, with a resume, until `byte` comes in the second micro-batch of the second rank."""
    if dist.get_rank() == 0:
        write_corpus(root / "web", bad)
        (root / "books.txt").write_text("abababab\n" * 1000)
    dist.barrier()
    mix = f"data.mix={{books:{{path:{root}/books.txt,weight:1}},web:{{path:{root}/web,weight:2}}}}"
    words = (*JOB, mix, "trainer.devices=2", "trainer.accumulate_grad_batches=2", *overrides)
    job = job_for(*words)
    for seed in range(200):
        step, *where = first_meeting(job, seed, byte)
        if step in steps and where == [1, 1]:
            break
    else:
        raise AssertionError("no seed puts the document there")
    words += (f"seed={seed}", f"trainer.max_steps={step + 2}", f"output_dir={root}/run")
    train(job_for(*words, "trainer.stop_after_step=4"))
    dist.barrier()
    train(job_for(*words))
    dist.barrier()
    (event,) = [event for event in events(root / "run") if event["step"] == step and "documents" in event]
    (document,) = event["documents"]
    assert (document["file"], document["line"], document["row"]) == (f"{root}/web/web-1.jsonl", 7, None)
    assert (document["source"], document["rank"]) == ("web", 1)
    assert f"{root}/web/web-1.jsonl, line 7." in event["message"]
    return event, document


def a_hard_batch(root):
    noise = "".join(random.Random(0).sample("CDEFGHIJKLMNOPQRSTUVWXYZ", 16))
    event, document = planted(
        root, noise, ord(noise[8]), range(20, 28), "guards.spike.window=8", "guards.spike.warmup=8"
    )
    assert (event["kind"], event["action"], document["evidence"]) == ("spike", "log", "loss")
    assert document["excerpt"] == noise


def a_nan(root):
    event, document = planted(root, "abab~ab", ord("~"), range(6, 12), POISONED)
    assert (event["action"], event["cause"], document["evidence"]) == ("skip", "batch", "position")
    assert document["excerpt"] == "abab~ab"


def a_lookup_that_fails_on_one_rank(root):
    at = Places.at
    if dist.get_rank() == 1:
        Places.at = None
    fault = "faults=[{target:batch,step:64,until:64,lasting:true}]"
    try:
        outcome = train(
            job_for(*JOB, "trainer.devices=2", "trainer.max_steps=66", fault, f"output_dir={root}")
        )
    finally:
        Places.at = at
    dist.barrier()
    (event,) = events(root)
    assert outcome["status"] == "finished" and event["kind"] == "spike" and "documents" not in event


SCENARIOS = {each.__name__: each for each in (a_hard_batch, a_nan, a_lookup_that_fails_on_one_rank)}


@pytest.fixture(scope="module")
def outcomes():
    return run_on_ranks("tests.trainer.test_documents:SCENARIOS")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_ranks(outcomes, scenario):
    assert outcomes[scenario] == "ok"


@pytest.fixture
def small(tmp_path, monkeypatch):
    """One step takes all of this corpus."""
    monkeypatch.chdir(tmp_path)
    write_corpus(Path("web"), SECRET, lines=8)
    return (*SINGLE, "data.path=web", "data.cache_dir=cache", "data.batch_size=16")


@pytest.mark.parametrize("is_sent", [False, True], ids=["kept", "sent"])
def test_the_excerpt_reaches_wandb_only_if_the_user_says_so(small, is_sent, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("run/wandb/staging").absolute()))
    options = ("guards.diagnosis.upload_bundles=true", "guards.recovery.max_skips=1", "wandb.mode=offline")
    run(*small, POISONED, *options, *["wandb.excerpts=true"] * is_sent)
    last, sent = events(Path("run"))[-1], WandbFile(Path("run"))
    assert last["action"] == "halt" and last["documents"][0]["excerpt"] == r"[red]\x1b[2Jsecret~"
    assert sent.of("artifact") and "web-1.jsonl, line 7" in sent.table()[-1]["message"]
    assert ("secret" in sent.table()[-1]["message"]) == ("secret" in sent.of("alert")[-1].text) == is_sent
    holders = {
        path.parts[1] for path in Path("run").rglob("*") if path.is_file() and b"secret" in path.read_bytes()
    }
    assert holders == ({"events.jsonl", "wandb"} if is_sent else {"events.jsonl"})


def test_a_resume_sends_no_earlier_excerpt_to_wandb(small, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("run/wandb/staging").absolute()))
    run(*small, POISONED, "trainer.stop_after_step=1")
    run(*small, "wandb.mode=offline")
    assert "web-1.jsonl, line 7" in WandbFile(Path("run")).table()[0]["message"]
    assert not any(path.is_file() and b"secret" in path.read_bytes() for path in Path("run/wandb").rglob("*"))


def test_the_console_shows_the_excerpt_as_plain_text(small, capsys):
    run(*small, POISONED, "trainer.max_steps=2")
    print_event(events(Path("run"))[0])
    assert (
        capsys.readouterr().out.splitlines()[-2].strip() == r'web/web-1.jsonl, line 7: "[red]\x1b[2Jsecret~"'
    )


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("faults=[{target:activation,where:blocks.0,step:1}]", "transient"),
        ("faults=[{target:weight,where:blocks.0,step:1}]", "state"),
        ("faults=[{target:activation,where:blocks.0,step:1,lasting:true}]", "state"),
        ("faults=[{target:activation,where:blocks.0,step:0,lasting:true}]", "unknown"),
    ],
    ids=["a retry passes", "a bad weight", "every batch fails", "no batch has passed"],
)
def test_no_document_is_quoted_unless_the_batch_is_what_differs(small, override, cause):
    found = run(*small, override).events
    assert found[0]["cause"] == cause and not any(
        "documents" in each or "jsonl" in each["message"] for each in found
    )


@pytest.mark.parametrize(
    ("fault", "is_quoted"),
    [
        ("target:batch,step:64,until:64,lasting:true", True),
        ("target:weight,where:head.out,kind:scale,factor:-1,step:64", False),
        ("target:activation,where:blocks.1,kind:scale,factor:-30,step:64", False),
        ("target:batch,step:65,lasting:true", False),
    ],
    ids=["a hard batch", "damage", "a fault in one pass", "in the last step"],
)
def test_a_spike_is_put_down_to_its_documents_only_if_the_next_loss_is_as_usual(fault, is_quoted):
    found = run(*JOB, "trainer.strategy=single", "trainer.max_steps=66", f"faults=[{{{fault}}}]").events
    assert found[0]["kind"] == "spike" and ("documents" in found[0]) == is_quoted


@pytest.mark.parametrize("is_old", [True, False], ids=["no index", "damaged index"])
def test_a_store_with_no_index_is_built_anew_and_a_damaged_one_only_costs_the_documents(small, is_old):
    index = job_for(*small).sources[0].store / INDEX
    index.unlink() if is_old else index.write_bytes(b"torn")
    run(*small, POISONED, "trainer.max_steps=2")
    (event,), outcome = events(Path("run")), summary(Path("run"))
    assert event["action"] == "skip" and ("documents" in event) == is_old
    assert outcome["status"] == "finished" and ("watch_failures" in outcome) != is_old
