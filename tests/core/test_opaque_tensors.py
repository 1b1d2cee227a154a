"""Weights that are frozen, in FP8 or sparse. `tests/exact` has those that cannot be read at all."""

import math

import pytest
import torch
from torch import nn

from guardtrain import Fault, GuardedLoop, default_guards
from tests.support.loops import Net, Run


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_a_frozen_weight_that_can_be_read_is_restored_if_it_breaks_a_step(dtype):
    model, calls = Net(), iter(range(100))
    model.odd = nn.Parameter(torch.ones(4).to(dtype), requires_grad=False)
    model.before_loss = lambda: next(calls) == 6 and model.odd.data.fill_(math.nan)
    model.last.register_forward_hook(lambda module, args, output: output * model.odd.float().mean())
    run = Run(default_guards(), model=model).under("plain")
    assert [(event["action"], event["where"]) for event in run.events] == [("rollback", "odd")]
    assert run.model.odd.float().tolist() == [1.0] * 4


def test_a_sparse_weight_that_trains_is_rolled_back(tmp_path):
    model = nn.Linear(4, 1)
    model.graph = nn.Parameter(torch.eye(4).to_sparse())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(x):
        return model(torch.sparse.mm(model.graph, x).t()).square().mean()

    guards = [Fault(target="weight", where="bias", step=3), *default_guards()]
    with GuardedLoop(model, optimizer, loss, tmp_path, guards=guards) as loop:
        for _ in range(4):
            before = model.graph.detach().to_dense()
            if loop.forward_backward(torch.ones(4, 2)).ok:
                optimizer.step()
    assert not torch.equal(before, torch.eye(4))
    assert torch.equal(model.graph.detach().to_dense(), torch.eye(4))
