"""Scripts on two real ranks. `tests/exact` has their recovery."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import guardtrain
from guardtrain.loops.script import attach
from tests.exact.layouts import ddp, in_fsdp1, train
from tests.scripts.trial import (
    Tower,
    Trial,
    loss_on,
    rank,
    same,
)
from tests.support import blocks
from tests.support.cli import events, summary
from tests.support.ranks import run_on_ranks


def ranks_that_train_alone(folder):
    """As in a search over seeds, where one's NaN must cost the other nothing."""

    def alone(trial):
        train(trial, trial.watch(Tower()))

    faulty = Trial(folder, 1).run(alone)
    assert same(faulty, Trial().run(alone)) == (rank() == 0)
    assert all(weight.isfinite().all() for weight in faulty.weights)


def ddp_that_has_lost_its_hooks(folder):
    """Its ranks never talk either, but they are meant to."""

    def moved(trial):
        train(trial, nn.parallel.DistributedDataParallel(trial.watch(Tower())).double().float())

    Trial(folder, steps=55).run(moved)
    assert [event.get("topic") for event in events(folder)] == ["replicas"]


def an_optimizer_of_one_rank(folder):
    def with_linear_probe(trial):
        ddp(trial)
        if rank() == 0:
            probe = nn.Linear(6, 2)
            loss_on(probe, 0).backward()
            torch.optim.SGD(probe.parameters()).step()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attach, "_PATIENCE", attach._PATIENCE / 30)
        assert same(Trial(folder).run(with_linear_probe), Trial().run(with_linear_probe))
    assert "SGD" in summary(folder)["notices"][-1]


def a_wrong_te_layer_under_fsdp1(folder, use_orig_params):
    from guardtrain.trainer.models.te_loading import load_te

    load_te("cpu")
    import transformer_engine.pytorch as te

    for name, last in {"right": {}, "wrong": {"apply_residual_connection_post_layernorm": True}}.items():
        torch.manual_seed(0)
        layers = [blocks.te_layer(te, blocks.LLAMA, **more) for more in ({}, {}, last)]
        model = in_fsdp1(nn.Sequential(*layers), te.TransformerLayer, use_orig_params=use_orig_params)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        probe = guardtrain.DivergenceProbe("*", lambda _: blocks.Block(blocks.LLAMA))
        with guardtrain.attach(model, optimizer, folder / name, guards=guardtrain.default_guards(probe)):
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(2, blocks.LENGTH, blocks.WIDTH)).square().mean().backward()
                optimizer.step()
        dist.barrier()
        assert "watch_failures" not in summary(folder / name), summary(folder / name)
    assert not events(folder / "right") and summary(folder / "right")["probed"]["2"]["checked"]
    (event,) = events(folder / "wrong")
    assert (event["kind"], event["where"], event["step"]) == ("divergence", "2", 0), event
    assert "apply_residual_connection_post_layernorm" in event["settings"], event


SCENARIOS = {
    "ranks that train alone": ranks_that_train_alone,
    "DDP that has lost its hooks": ddp_that_has_lost_its_hooks,
    "an optimizer of one rank": an_optimizer_of_one_rank,
    "a wrong TE layer under fsdp1": partial(a_wrong_te_layer_under_fsdp1, use_orig_params=False),
    "a wrong TE layer under fsdp1, with its original weights": partial(
        a_wrong_te_layer_under_fsdp1, use_orig_params=True
    ),
}


@pytest.fixture(scope="module")
def outcomes():
    return run_on_ranks(f"{__name__}:SCENARIOS")


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, outcomes):
    assert outcomes[name] == "ok", outcomes[name]
