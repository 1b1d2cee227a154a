"""Several sources, mixed by weight."""

import numpy as np
import pytest

from benchmarks.harness import TINY, job_for, run
from guardtrain.errors import InputError
from guardtrain.trainer.data.batches import Mixture, Sequences
from guardtrain.trainer.data.readers import builtin_text
from tests.support.cli import events, summary
from tests.support.toy import read_lines
from tests.support.wandb_file import WandbFile

JOB = ("recipe=native_llama", *TINY, "trainer.strategy=single", "trainer.val_batches=2")
MIX = "data.mix={prose:{path:prose.txt,weight:3},easy:{path:easy.csv,weight:1,field:body}}"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prose.txt").write_text(builtin_text()[:30_000], encoding="utf-8")
    (tmp_path / "easy.csv").write_text("body\n" + ("ab" * 200 + "\n") * 20)


@pytest.mark.parametrize("weights", [(3, 1), (0.7, 0.2, 0.1), (0, 1e-3, 1, 0), (1,)], ids=str)
def test_each_source_has_its_share_at_every_point_and_goes_through_its_own_order(weights):
    sources = [Sequences(np.arange(100) + 1000 * index, 4, seed=0) for index in range(len(weights))]
    whole = Mixture(sources, weights).take(0, 2000)
    for index, (source, weight) in enumerate(zip(sources, weights, strict=True)):
        is_its = whole[:, 0] // 1000 == index
        assert np.abs(is_its.cumsum() - np.arange(1, 2001) * weight / sum(weights)).max() <= 1
        assert whole[is_its].tolist() == [source.sequence(n).tolist() for n in range(is_its.sum())]
    assert np.array_equal(Mixture(sources, weights).take(1234, 7), whole[1234:1241])


def test_each_source_has_a_validation_loss_and_their_weighted_mean_is_the_runs(tmp_path):
    options = ("trainer.accumulate_grad_batches=2", "optimizer.lr=0.01", "wandb.mode=offline")
    run(*JOB, MIX, *options, "trainer.max_steps=40", "output_dir=run")
    outcome, row = summary(tmp_path / "run"), read_lines(tmp_path / "run/metrics.jsonl")[-1]
    losses = outcome["val_losses"]
    assert losses == {"easy": row["val/loss/easy"], "prose": row["val/loss/prose"]}
    assert outcome["val_loss"] == pytest.approx(0.25 * losses["easy"] + 0.75 * losses["prose"])
    assert losses["easy"] < losses["prose"] / 10 and events(tmp_path / "run") == []
    sent = WandbFile(tmp_path / "run").history
    assert [row["val/loss/easy"] for row in sent if "val/loss/easy" in row] == [losses["easy"]]


def test_a_mix_resumes_exactly_however_it_is_written(tmp_path):
    steps = "trainer.max_steps=7", "data.batch_size=3"
    run(*JOB, MIX, *steps, "output_dir=whole")
    run(*JOB, MIX, *steps, "output_dir=parts", "trainer.stop_after_step=2")
    other_order = (
        "+data.mix.easy={path:easy.csv,weight:0.25}",
        "+data.mix.prose={path:prose.txt,weight:0.75}",
    )
    run(*JOB, *other_order, "data.field=body", *steps, "output_dir=parts")
    whole, parts = summary(tmp_path / "whole"), summary(tmp_path / "parts")
    assert parts["resumed_from_step"] == 3
    assert (parts["weights_sha256"], parts["val_losses"]) == (whole["weights_sha256"], whole["val_losses"])


REFUSED = {
    "data.path=prose.txt": "data.path and data.mix are both set",
    "data.mix.easy.weight=-1": "data.mix.easy.weight=-1 is not valid",
    "data.mix.easy.weight=0 data.mix.prose.weight=0": "no source with a weight above 0",
    "+data.mix.more.path=prose.txt": "data.mix.more.weight must be set",
    "+data.mix.more=prose.txt": "data.mix.more is not valid.*a path and a weight",
    "+data.mix.easy.feild=a": "data.mix.easy.feild is not a setting",
    "data.mix.easy.field=text": "easy.csv has no column 'text'.*under data.mix.easy",
    "data.token_dtype=float32": "data.token_dtype=float32 is no integer type",
}


@pytest.mark.parametrize("words", REFUSED)
def test_mistakes_are_refused(words):
    with pytest.raises(InputError, match=REFUSED[words]):
        job_for(*JOB, MIX, *words.split())
