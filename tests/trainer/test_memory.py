"""The sums that are done before a run. `tests/device` sets them beside a measured peak."""

import re

import pytest
import torch

from benchmarks.harness import TINY, compose, job_for, run
from guardtrain import hardware
from guardtrain.errors import InputError
from guardtrain.trainer import memory
from guardtrain.trainer.config import parse
from guardtrain.trainer.memory import Room, plan_memory
from guardtrain.trainer.models.llama import Llama
from tests.support.cli import QUICK, refused

H100 = Room(host=250 * 10**9, gpu=85 * 10**9)
LLAMA_8B = (
    "model.dim=4096 model.n_layers=32 model.ffn_dim=14336 model.vocab_size=128256 model.tie_embeddings=false"
)


def plan(overrides, room=H100):
    return plan_memory(parse(compose("recipe=te_llama_1b", *overrides.split())), room)


@pytest.mark.parametrize("shape", ["", "model.qk_norm=true model.tie_embeddings=false model.head_dim=48"])
def test_every_weight_is_counted(shape):
    config = parse(compose("recipe=te_llama_1b", "model.backend=native", *shape.split()))
    with torch.device("meta"):
        sizes = [weight.nbytes for weight in Llama(config.model).parameters()]
    planned = plan_memory(config, H100)
    assert (planned.device["gradients"], planned.device["optimizer"]) == (sum(sizes), 2 * sum(sizes))
    assert planned.snapshots == 2 * 3 * sum(2 ** (size - 1).bit_length() for size in sizes)


@pytest.mark.parametrize("devices", [1, 8])
def test_the_large_recipe_fits_an_h100_and_says_so_in_one_line(devices):
    planned = plan(f"trainer.devices={devices}")
    parts = r"\(weights .*, gradients .*, optimizer .*, activations .*, probe .*\)"
    assert re.fullmatch(
        rf"about [\d.]+ of 85 GB on the GPU {parts}, and [\d.]+ of 250 GB on the host .*", str(planned)
    )


@pytest.mark.parametrize(
    ("overrides", "setting"),
    [
        ("trainer.accumulate_grad_batches=1", "trainer.accumulate_grad_batches="),
        (
            "model.loss_chunk_tokens=null model.vocab_size=400000 trainer.accumulate_grad_batches=8",
            "model.loss_chunk_tokens=",
        ),
        ("data.seq_len=131072 data.batch_size=16", "model.activation_checkpointing=true"),
        (f"{LLAMA_8B} trainer.devices=8 trainer.strategy=ddp", "trainer.strategy=fsdp"),
        (f"{LLAMA_8B} trainer.devices=8 trainer.replicas=8", "trainer.replicas=1"),
        (
            f"{LLAMA_8B} trainer.devices=8 trainer.reduce_gradients=step data.seq_len=8192",
            "trainer.reduce_gradients=auto",
        ),
    ],
)
def test_the_settings_that_a_refusal_names_make_it_fit(overrides, setting):
    with pytest.raises(InputError, match="cannot fit") as refusal:
        plan(overrides)
    advice = re.search(r"It would fit with (.*)\. To try", str(refusal.value))[1]
    assert setting in advice and plan(f"{overrides} {advice}").fits
    assert not plan(f"{overrides} trainer.check_memory=false").fits


def test_a_probe_that_alone_cannot_fit_a_gpu_is_a_warning():
    overrides = (
        "recipe=te_llama_1b",
        *LLAMA_8B.split(),
        "trainer.devices=8",
        "model.activation_checkpointing=true",
    )
    config = parse(compose(*overrides))
    line = memory.describe(plan_memory(config, Room(H100.host, 24 * 10**9)), config)
    assert line.endswith("The probe will not fit. It would fit with guards.probe.enabled=false.")


def test_snapshots_give_way_unless_their_budget_was_set():
    small_host = Room(host=20 * 10**9, gpu=H100.gpu)
    assert plan("", small_host).snapshots == 0
    with pytest.raises(InputError, match=r"fit with guards\.recovery\.snapshot_budget_gb=null\."):
        plan("guards.recovery.snapshot_budget_gb=100", small_host)


def test_gradients_are_reduced_once_a_step_where_that_fits():
    assert plan("trainer.devices=8").reduces_once
    assert not plan(f"{LLAMA_8B} trainer.devices=8", Room(H100.host, 48 * 10**9)).reduces_once
    assert not plan("trainer.devices=8 trainer.reduce_gradients=micro_batch").reduces_once
    assert not plan("trainer.devices=1").reduces_once  # there is nothing to send


@pytest.mark.parametrize(
    ("size", "setting"),
    [
        ("model.ffn_dim=10000000000", "model.ffn_dim"),
        ("model.n_layers=10000000000", "model.n_layers"),
        ("model.vocab_size=100000000000", "model.vocab_size"),
        ("data.batch_size=1000000000039", "data.batch_size"),
        ("data.seq_len=10000000000", "data.seq_len"),
    ],
)
def test_an_absurd_size_is_bad_input(size, setting):
    with pytest.raises(InputError, match=f"cannot fit.*Lower .*{setting}"):
        job_for(*QUICK, size)


def test_the_command_refuses_it_in_one_line_and_leaves_nothing(tmp_path):
    assert "cannot fit" in refused(*QUICK, "model.n_layers=10000000000", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_large_run_says_what_it_needs_and_a_small_one_does_not(monkeypatch):
    said = []
    monkeypatch.setattr("guardtrain.trainer.run.say", lambda text, *_: said.append(text))
    for large in (memory._LARGE, 1):
        monkeypatch.setattr(memory, "_LARGE", large)
        run(*TINY, "recipe=native_llama", "trainer.max_steps=1")
    assert [line.startswith("Each rank needs about") for line in said] == [False, False, True]


def test_on_a_cpu_snapshots_get_only_what_training_leaves(monkeypatch):
    job = (*TINY, "recipe=native_llama", "trainer.max_steps=22")
    planned = plan_memory(parse(compose(*job)), Room(10**9))
    monkeypatch.setattr(
        hardware, "host_bytes", lambda ranks: planned.device_bytes + planned.snapshots * 3 // 4
    )
    with pytest.warns(UserWarning, match="Only one is kept"):
        run(*job)


@pytest.mark.parametrize("backend", ["native", "te"])
def test_on_a_gpu_the_scores_count_in_fp32_where_attention_is_not_fused(backend):
    def growth(precision):
        settings = f"model.backend={backend} trainer.precision={precision} trainer.check_memory=false"
        short, long = (plan(f"{settings} data.seq_len={n}").device["activations"] for n in (4096, 8192))
        return long / short

    assert growth("bf16") < 2.1 and growth("fp32") > 3
