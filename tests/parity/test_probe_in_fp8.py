"""The probe on a user's own TE layers in FP8."""

import json

import pytest
import torch

from guardtrain import DivergenceProbe, GuardedLoop
from guardtrain.parity import capture
from guardtrain.parity.fp8 import format_of
from tests.support.blocks import LLAMA, Block, te_layer
from tests.support.toy import read_lines

SETTINGS, WIDTH = LLAMA | {"kv_channels": 16, "ffn_hidden_size": 96}, 64


@pytest.fixture
def train(te, tmp_path):
    from transformer_engine.common import recipe

    def train(name, before_step=lambda layer, step: 1, probed=True, theirs=SETTINGS, **options):
        """`before_step` returns a factor on the loss."""
        torch.manual_seed(0)
        model, chosen = torch.nn.Sequential(te_layer(te, SETTINGS, WIDTH)), getattr(recipe, name)(**options)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

        def loss_fn(batch):
            with te.autocast(recipe=chosen):
                return (model(batch[0]) - batch[0].roll(1, -1)).square().mean() * batch[1]

        probe = DivergenceProbe("0", lambda live: Block(theirs, width=WIDTH), every_n_steps=1)
        folder = tmp_path / str(probed)
        with GuardedLoop(model, optimizer, loss_fn, folder, guards=[probe] * probed) as loop:
            for step in range(6):
                loop.forward_backward((torch.randn(4, 32, WIDTH), 1e-3 * before_step(model[0], step)))
                optimizer.step()
        return read_lines(folder / "events.jsonl"), read_lines(folder / "metrics.jsonl"), model

    return train


@pytest.mark.parametrize("name", ["Float8CurrentScaling", "DelayedScaling", "Float8BlockScaling"])
def test_a_healthy_recipe_is_near_its_noise_even_with_a_hard_batch_and_is_left_alone(train, name):
    def hard_batch(layer, step):
        return 30 if step == 4 else 1

    events, metrics, model = train(name, hard_batch)
    assert events == [] and 0.5 < metrics[3]["divergence/0"] < 2 and metrics[3]["fp8_underflow/0"] < 0.01
    if name == "DelayedScaling":  # whose scales are 1 at first, and a step late afterwards
        assert metrics[0]["fp8_underflow/0"] > 0.9 and metrics[4]["fp8_saturation/0"] > 0.5
    assert all(map(torch.equal, model.parameters(), train(name, hard_batch, probed=False)[2].parameters()))


@pytest.mark.parametrize(
    ("key", "scale", "phase", "words"),
    [
        ("scaling_bwd", 1.0, "backward", "of a gradient underflows"),
        ("scaling_bwd", 1e15, "backward", "of a gradient saturates"),
        ("scaling_fwd", 1e5, "forward", "FP8 scale of layernorm_mlp does not follow"),
    ],
)
def test_a_scale_that_sticks_is_named(train, key, scale, phase, words):
    def stick(layer, step):
        if step >= 3:
            layer.layernorm_mlp.fp8_meta[key].scale.fill_(scale)
        return 1

    (event,), *_ = train("DelayedScaling", stick)
    assert (event["step"], event["phase"], event["cause"]) == (4, phase, "precision")
    assert words in event["message"]


def test_a_known_difference_hides_no_stuck_scale(train):
    def stick(layer, step):
        if step >= 3:
            layer.layernorm_mlp.fp8_meta["scaling_bwd"].scale.fill_(1)
        return 1

    events = train("DelayedScaling", stick, theirs=SETTINGS | {"layernorm_epsilon": 1e-3})[0]
    assert [(e["step"], e["cause"]) for e in events] == [(0, "implementation"), (4, "precision")]


def test_a_recipe_that_is_not_modelled_is_not_checked(train, tmp_path, monkeypatch):
    from transformer_engine.common import recipe

    assert format_of(recipe.NVFP4BlockScaling()) is None and format_of(recipe.MXFP8BlockScaling()).block == 32
    monkeypatch.setattr(capture, "format_of", lambda recipe: None)  # the reference kernels have no NVFP4
    with pytest.warns(UserWarning, match="FP8 is not checked"):
        assert train("Float8CurrentScaling")[0] == []
    assert json.loads((tmp_path / "True/summary.json").read_text())["probed"]["0"] == {
        "checked": 0,
        "missed": 6,
    }
