"""A name that only resembles a known one is not taken for it."""

import pytest
import torch
from torch import nn

import guardtrain
from guardtrain.errors import InputError
from guardtrain.hardware import peak_flops


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA RTX A1000", None), ("NVIDIA A100-SXM4-80GB", 312e12), ("NVIDIA GH200 480GB", 989e12)],
)
def test_a_gpu_gets_only_its_own_peak(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda")) == peak


def test_a_replay_refuses_a_precision_that_it_would_not_apply(tmp_path):
    model = nn.Linear(4, 1)

    def loss_fn(batch):
        return model(batch).square().mean()

    with guardtrain.GuardedLoop(model, torch.optim.SGD(model.parameters()), loss_fn, tmp_path) as loop:
        assert not loop.forward_backward(torch.full((2, 4), torch.nan)).ok
    bundle = tmp_path / "incidents/0"
    for precision in ("bf16-mixed", "32-true", 32):
        assert guardtrain.replay(bundle, model, loss_fn=loss_fn, precision=precision)
    for precision in ("bf16", "64-true"):
        with pytest.raises(InputError, match="Choices: 16-mixed, 32-true, bf16-mixed"):
            guardtrain.replay(bundle, model, loss_fn=loss_fn, precision=precision)
