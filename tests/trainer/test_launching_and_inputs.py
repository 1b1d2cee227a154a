"""What a job reads before it trains, and how it is started, saved and requeued."""

import errno
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch

from guardtrain.cli import jobs, launch
from guardtrain.numerics import shards
from guardtrain.reports.origin import Origin
from guardtrain.trainer import checkpoint_io
from guardtrain.trainer.checkpoint_files import damage
from guardtrain.trainer.data.readers import find_files
from guardtrain.trainer.data.tokenizer import load_tokenizer
from guardtrain.trainer.defaults import stored_config
from guardtrain.trainer.models.sizes import flops_per_token
from tests.support.ranks import run_on_ranks


def test_the_launcher_imports_no_torch():
    code = "import sys, guardtrain.cli.hydra_app, guardtrain.cli.bisect; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("shard", ["a.npy", "a.bin"])
def test_a_readme_beside_tokens_is_not_the_corpus(shard, tmp_path, capsys):
    (tmp_path / "README.md").write_text("How these were made.")
    assert find_files([str(tmp_path)]) == [tmp_path / "README.md"]
    np.arange(100).tofile(tmp_path / shard)
    assert find_files([str(tmp_path)]) == [tmp_path / shard]
    assert f"Leaving out {tmp_path / 'README.md'}" in capsys.readouterr().out


def test_a_tokenizer_file_may_be_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    words = tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a")
    tokenizers.Tokenizer(words).save(str(tmp_path / "words.json"))
    assert load_tokenizer("~/words.json").vocab_size == 2


def test_layers_with_full_attention_count_all_their_flops():
    def flops(**settings):
        return flops_per_token(stored_config({"name": "a", "model": {"n_layers": 2, **settings}}).model, 64)

    assert 2 * flops(sliding_window=8, full_attention_layers=[0]) == flops() + flops(sliding_window=8)


@pytest.mark.parametrize("is_dated", [False, True])
def test_under_srun_a_job_is_requeued_only_if_it_would_resume(is_dated, tmp_path, monkeypatch):
    for name, value in {"JOB_ID": "41", "STEP_ID": "0", "NTASKS": "2", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    config = stored_config({"name": "a", "output_dir": str(tmp_path), "trainer": {"devices": 2}})
    request = jobs.Request(config.model_dump(mode="json"), {}, Origin({}, [], []), is_dated)
    interrupted = {"status": "interrupted", "signal": int(signal.SIGUSR1)}
    with (
        mock.patch("guardtrain.trainer.run.train", return_value=interrupted),
        mock.patch.object(jobs, "HydraConfig"),
        mock.patch.object(launch, "load_training_libraries"),
        mock.patch.object(launch, "_requeue") as requeue,
    ):
        assert jobs.run_alone(request, "stamp") == launch.REQUEUED
    assert requeue.call_count == (not is_dated)


def one_rank_cannot_read_its_files_back(folder):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    manifest = {"step": 1, "cursor": 0, "config": {}, "architecture": {}, "callbacks": {}}
    error = OSError(errno.EIO, os.strerror(errno.EIO))
    failing = error if shards.rank() else checkpoint_io.file_digest
    with (
        mock.patch.object(checkpoint_io, "file_digest", side_effect=failing),
        pytest.raises(OSError, match=error.strerror),
    ):
        checkpoint_io.save(folder / "first", model, optimizer, manifest)
    checkpoint_io.save(folder / "second", model, optimizer, manifest)
    assert not (folder / "first").exists() and damage(folder / "second") is None


SAVES = {"unreadable": one_rank_cannot_read_its_files_back}


def test_a_save_that_fails_on_one_rank_is_dropped_on_all():
    assert run_on_ranks("tests.trainer.test_launching_and_inputs:SAVES") == {"unreadable": "ok"}
