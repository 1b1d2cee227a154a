"""The Llama trainer on the simulated device, with and without FSDP2."""

import gc
from pathlib import Path

import pytest
import torch.distributed as dist

from benchmarks.harness import TINY, job_for
from guardtrain.reports.run import Run
from guardtrain.trainer import device, parallel
from guardtrain.trainer.defaults import stored_config
from guardtrain.trainer.memory import Room, plan_memory
from guardtrain.trainer.run import train
from tests.device import sim

ROOM = Room(host=10**10, gpu=10**10)
PROBED = "guards.probe.every_n_steps=1 guards.probe.device='sim:0'"  # named, or native would not be probed
JOB = (*TINY, "recipe=native_llama", "model.dropout=0.1", "trainer.val_batches=1", "trainer.max_steps=12")


@pytest.fixture(autouse=True)
def trainer_on_sim(monkeypatch):
    """The config takes only real devices. One rank has nothing to send, so its process group does nothing."""
    real = parallel.strategy_for
    monkeypatch.setattr(device, "device_type", lambda config: "sim")
    monkeypatch.setattr(device, "room", lambda config: ROOM)
    monkeypatch.setattr(
        parallel,
        "strategy_for",
        lambda config, **_: sim.strategy() if config.strategy == "single" else real(config),
    )
    dist.init_process_group("cpu:gloo,sim:fake", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(params=["single", "fsdp"])
def run(request):
    def run(*overrides):
        job = job_for(*JOB, f"trainer.strategy={request.param}", *overrides)
        assert train(job)["device"] == "sim"
        return Run.load(Path(job.config.output_dir))

    return run


def test_recovery_and_resume_are_exact(run, tmp_path):
    retried = "{target:activation,where:blocks.1,step:2}"
    skipped = "{target:activation_gradient,where:blocks.1.mlp,step:8,until:9,lasting:true}"
    rolled_back = "{target:weight,where:blocks.0,step:9}"
    whole = run(f"faults=[{retried},{skipped}]")
    assert [(e["step"], e["action"]) for e in whole.events] == [(2, "retry"), (8, "skip"), (9, "skip")]
    assert (whole.events[1]["phase"], whole.events[1]["where"]) == ("backward", "blocks.1.mlp.down")

    run(f"output_dir={tmp_path}", "trainer.stop_after_step=7")
    resumed = run(f"output_dir={tmp_path}", f"faults=[{rolled_back}]")
    assert [(e["step"], e["action"], e["restored_step"]) for e in resumed.events] == [(9, "rollback", 8)]
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]


def test_the_device_agrees_with_the_cpu_under_the_probe(run):
    probed = run("guards.probe.device=cpu", "guards.probe.every_n_steps=4")
    assert probed.events == [] and len(probed.series["divergence/blocks.1"].values) == 3
    assert probed.summary["weights_sha256"] == run("guards=off").summary["weights_sha256"]


@pytest.mark.parametrize(("run", "accumulate"), [("single", 1), ("fsdp", 2)], indirect=["run"])
def test_a_healthy_step_has_two_syncs(run, accumulate):
    counter = "callbacks=[{_target_:tests.device.sim.SyncCounter}]"
    run(f"trainer.accumulate_grad_batches={accumulate}", "trainer.max_steps=25", counter)
    assert sim.SyncCounter.last.by_step[2:] == [2] * 22


def test_a_probed_module_costs_a_few_syncs(run):
    counter = "callbacks=[{_target_:tests.device.sim.SyncCounter}]"
    probed = run(*PROBED.split(), "model.dropout=0", "trainer.max_steps=6", counter)
    assert [counts["checked"] for counts in probed.summary["probed"].values()] == [6, 6, 6]
    assert max(sim.SyncCounter.last.by_step[2:]) <= 2 + 3 * 3


@pytest.mark.parametrize(
    ("run", "size"),
    [
        ("single", "model.dim=256 model.ffn_dim=768"),
        ("fsdp", "model.dim=256 model.ffn_dim=768"),
        ("single", "data.batch_size=64 model.n_layers=4"),
        ("fsdp", "data.batch_size=64 model.n_layers=8 model.activation_checkpointing=true"),
        ("fsdp", "data.batch_size=16 model.vocab_size=4096"),
        ("single", f"model.dim=64 model.vocab_size=4096 data.batch_size=1 {PROBED}"),
        ("single", f"data.batch_size=32 {PROBED}"),
        ("fsdp", f"model.dim=256 model.ffn_dim=768 {PROBED} guards.probe.fp32_every_probe=true"),
    ],
    indirect=["run"],
)
def test_the_memory_plan_is_near_the_peak(run, size):
    gc.collect()
    sim.take_peak_bytes()
    before = sim.take_peak_bytes()
    config = stored_config(run(*size.split(), "model.dropout=0", "trainer.max_steps=3").folder.read_config())
    assert 0.7 < plan_memory(config, ROOM).device_bytes / (sim.take_peak_bytes() - before) < 1.05


@pytest.mark.parametrize(
    ("run", "own"),
    [("single", "model.module._target_={}.Shared"), ("fsdp", "model.block._target_={}.Attention")],
    indirect=["run"],
)
def test_own_code_with_muon_moves_to_the_device_and_resumes(run, own, tmp_path, monkeypatch):
    # FSDP moves weights by setting `.data`, which works for CUDA and not for this device.
    shard = parallel.shard
    monkeypatch.setattr(parallel, "shard", lambda model, *others: shard(model.to("sim"), *others))
    job = (own.format("tests.support.own"), "optimizer=muon", "trainer.max_steps=4", "trainer.precision=fp32")
    run(*job, f"output_dir={tmp_path}", "trainer.stop_after_step=1")
    resumed = run(*job, f"output_dir={tmp_path}", "guards.probe.enabled=false")
    assert resumed.events == [] and resumed.summary["weights_sha256"] == run(*job).summary["weights_sha256"]
