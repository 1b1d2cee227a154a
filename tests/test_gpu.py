"""What only a GPU can show. Each runs in a fresh process, since other tests load TE for the CPU."""

import importlib.util
from contextlib import nullcontext

import pytest
import torch

from guardtrain import Fault, GuardedLoop, Recovery, attach, default_guards
from tests.support.cli import events, guardtrain, summary

pytestmark = pytest.mark.gpu
JOB = ("trainer.accelerator=cuda", "trainer.max_steps=30", "wandb.mode=disabled")
FAULTS = "faults=[{target:activation,where:blocks.1,step:3},"
FAULTS += (
    "{target:activation,where:blocks.0,step:5,until:5,lasting:true},{target:weight,where:blocks.2,step:25}]"
)


@pytest.fixture(params=["native_llama", "te_llama", "te_llama_fp8"])
def recipe(request):
    if request.param != "native_llama" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs TE")
    if request.param == "te_llama_fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    return f"recipe={request.param}"


def test_a_healthy_run_has_no_events(recipe, tmp_path):
    guardtrain(recipe, *JOB, f"output_dir={tmp_path}")
    assert events(tmp_path) == [] and summary(tmp_path)["val_loss"] < 4
    assert summary(tmp_path)["kernels"] == ("torch" if "native" in recipe else "cuda")


def test_an_audit_is_clean(recipe, tmp_path):
    printed = guardtrain("audit", recipe, *JOB, cwd=tmp_path).stdout
    assert "Nothing was found" in printed and "raised" not in printed


@pytest.mark.parametrize("devices", [1, 2])
def test_the_ladder(recipe, devices, tmp_path):
    if torch.cuda.device_count() < devices:
        pytest.skip("needs two GPUs")
    guardtrain(recipe, *JOB, FAULTS, f"trainer.devices={devices}", f"output_dir={tmp_path}")
    assert [(e["step"], e["action"]) for e in events(tmp_path)] == [
        (3, "retry"),
        (5, "skip"),
        (25, "rollback"),
    ]


def test_with_deterministic_kernels_a_retried_run_ends_on_the_clean_weights(recipe, tmp_path):
    job = (recipe, *JOB, "trainer.deterministic=true", "data.seq_len=1024", "guards.probe.enabled=false")
    guardtrain(*job, f"output_dir={tmp_path}/clean")
    guardtrain(*job, "faults=[{target:activation,where:blocks.1,step:3}]", f"output_dir={tmp_path}/retried")
    clean, retried = summary(tmp_path / "clean"), summary(tmp_path / "retried")
    assert (retried["retries"], retried["weights_sha256"]) == (1, clean["weights_sha256"])


def test_a_rate_that_is_too_high_is_lowered(recipe, tmp_path):
    guardtrain(
        recipe, *JOB, "trainer.max_steps=400", "optimizer.lr=0.3", "guards=heal", f"output_dir={tmp_path}"
    )
    assert (
        summary(tmp_path)["remedies"][0]["name"].startswith("rate:") and summary(tmp_path)["val_loss"] < 2.5
    )


@pytest.mark.parametrize("strategy", ["fsdp", "single"])
def test_blocks_that_replay_cuda_graphs_are_probed(strategy, tmp_path):
    job = ("compile.blocks=true", "compile.mode=reduce-overhead", "guards.probe.every_n_steps=5")
    guardtrain("recipe=native_llama", *JOB, *job, f"trainer.strategy={strategy}", f"output_dir={tmp_path}")
    assert events(tmp_path) == [] and summary(tmp_path)["probed"]["blocks.0"] == {"checked": 6, "missed": 0}


@pytest.mark.filterwarnings("ignore:.*CUDA graph")
def test_a_step_in_a_cuda_graph_is_left_alone_and_is_not_called_healthy(tmp_path):
    def train(guarding):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(32, 1).cuda(), torch.randn(64, 32, device="cuda")
        optimizer, graph = torch.optim.AdamW(model.parameters(), capturable=True), torch.cuda.CUDAGraph()
        with guarding(model, optimizer, output_dir=tmp_path):
            for context in (torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph)):
                torch.cuda.synchronize()
                optimizer.zero_grad()
                with context:
                    model(x).square().mean().backward()
                    optimizer.step()
            for _ in range(5):
                graph.replay()
        return model.weight

    assert torch.equal(train(lambda *_, **__: nullcontext()), train(attach))
    assert summary(tmp_path)["health"] == "suspect"


def test_default_dropout_is_a_divergence(tmp_path):
    guardtrain("recipe=te_llama", *JOB, "++model.te_kwargs.hidden_dropout=0.1", f"output_dir={tmp_path}")
    assert summary(tmp_path)["first_divergence_step"] == 0


def test_recovery_is_exact_with_dropout_on_the_device():
    from tests.support.toy import LeaveOut, Toy, assert_same, fit

    planted = [
        Fault(target="activation", where="blocks.1", step=2),
        Fault(target="weight", where="last", step=23),
    ]
    options = {"accelerator": "cuda", "devices": 1, "max_steps": 26}
    faulty = fit(Toy("fused"), [*planted, *default_guards()], **options)
    assert faulty.actions == [(2, "retry"), (23, "rollback")]
    assert_same(faulty, fit(Toy("fused"), [LeaveOut(faulty.left_out)], **options))


def test_doctor():
    assert "FAILED" not in guardtrain("doctor", "--device", "cuda").stdout


def test_a_snapshot_that_the_update_could_overtake_holds_the_state_before_it(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    guards = default_guards(
        Recovery(snapshot_every_n_steps=3), Fault(target="weight", where="3.weight", step=7)
    )

    def state():
        return [t.clone() for w in model.parameters() for t in (w, *optimizer.state.get(w, {}).values())]

    with GuardedLoop(model, optimizer, lambda x: model(x).square().mean(), tmp_path, guards=guards) as loop:
        for step in range(8):
            if step == 6:
                kept = state()
            if loop.forward_backward(torch.randn(2, 4096, device="cuda")).ok:
                optimizer.step()
    assert [(e["action"], e["restored_step"]) for e in events(tmp_path)] == [("rollback", 6)]
    assert all(map(torch.equal, state(), kept))
