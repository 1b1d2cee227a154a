"""Guards name only what they have shown, and a rollback keeps an optimizer tied to its weights."""

import json

import pytest
import torch
from torch import nn

from guardtrain import DivergenceProbe, DriftGuard, Fault, GuardedLoop, Recovery, default_guards
from guardtrain.guards.differences import Differences


def train(model, optimizer, folder, guards, update=None):
    torch.manual_seed(0)
    dtype = next(model.parameters()).dtype
    with GuardedLoop(model, optimizer, lambda x: model(x).square().mean(), folder, guards=guards) as loop:
        for _ in range(6):
            model.zero_grad()
            if loop.forward_backward(torch.randn(4, 32, dtype=dtype)).ok:
                (update or optimizer.step)()
    return json.loads((folder / "summary.json").read_text())


class KeepsMasters(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-5})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            master = self.state[weight].setdefault("master", weight.float())
            weight.copy_(master.sub_(1e-5 * weight.grad.sign()))


@pytest.mark.parametrize(
    ("optimizer_for", "is_lost"),
    [
        (lambda model: torch.optim.Adam(model.parameters(), 1e-5), True),
        (lambda model: torch.optim.Adam(model[1].parameters(), 0.02), False),
        (lambda model: KeepsMasters(model.parameters()), False),
    ],
    ids=["rounded away", "not in the optimizer", "collected in fp32"],
)
def test_rounding_is_blamed_only_for_updates_that_it_has_erased(optimizer_for, is_lost, tmp_path):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1)).bfloat16()
    summary = train(model, optimizer_for(model), tmp_path, [DriftGuard(every_n_steps=1)])
    assert any("Rounding to bfloat16 erased" in each for each in summary["ailments"]) == is_lost


def test_a_module_that_proves_another_function_no_longer_differs_only_in_rounding():
    known = Differences()
    known.note_reported("block", {"precision"})
    known.note_reported("block", {"transient"})
    assert known.only_rounding == ["block"]
    known.note_reported("block", {"implementation"})
    assert (known.reported, known.only_rounding) == (["block"], [])


def test_a_weight_that_is_no_parameter_stays_itself_in_an_optimizers_state(tmp_path):
    model, scale = nn.Sequential(nn.Linear(32, 1)), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.01)
    optimizer.state[model[0].weight]["partner"] = scale
    summary = train(model, optimizer, tmp_path, [Recovery(), Fault(target="weight", where="0", step=3)])
    assert summary["rollbacks"] == 1 and optimizer.state[model[0].weight]["partner"] is scale


@pytest.mark.parametrize(("from_step", "checked"), [(0, 1), (4, 1), (100, 0)])
def test_a_retry_of_one_block_is_no_miss_of_the_others(from_step, checked, tmp_path):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    guards = default_guards(
        DivergenceProbe("*", from_step=from_step), Fault(target="activation", where="1", step=2)
    )
    summary = train(model, torch.optim.SGD(model.parameters(), 0.01), tmp_path, guards)
    assert summary["probed"]["0"] == {"checked": checked, "missed": 0}
    assert summary["health"] == "recovered" and "notices" not in summary
