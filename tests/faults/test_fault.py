import pytest
import torch

from guardtrain import Fault
from guardtrain.compat.pytorch import tree_leaves
from tests.support.toy import Toy, assert_same, fit


@pytest.mark.parametrize(
    "target", ["activation", "activation_gradient", "gradient", "weight", "optimizer_state", "batch"]
)
def test_without_guards_each_fault_ruins_the_run(target):
    fault = Fault(target=target, where="blocks.1.up", step=3)
    assert fit(Toy(), [fault]).state["last.weight"].isnan().any()
    assert fault.struck == [3]


def test_a_bit_flip_changes_one_exponent():
    module = fit(
        Toy(odd_parameters=True),
        [Fault(target="weight", where="first.bias", kind="bit_flip", step=0)],
        max_steps=1,
    ).module
    clean = Toy().first.bias
    assert module.first.bias[0].item() == clean[0].item() * 2.0**128
    assert torch.equal(module.first.bias[1:], clean[1:])


def test_chance_faults_repeat_and_leave_the_random_streams_alone():
    faults = [
        Fault(target="activation", where="first", kind="scale", factor=1.0, probability=0.3, seed=seed)
        for seed in (0, 0, 1)
    ]
    assert_same(fit(Toy(), faults, max_steps=30), fit(Toy(), max_steps=30))
    assert faults[0].struck == faults[1].struck != faults[2].struck


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"where": "blocks.9", "step": 0}, "matches nothing"),
        ({"where": "first", "step": 0, "rank": 1}, "last rank is 0"),
        ({"where": "first"}, "step or a probability"),
    ],
)
def test_a_fault_that_could_never_strike_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fit(Toy(), [Fault(target="activation", **options)])


@pytest.mark.parametrize("wrap", [lambda x: (None, x), lambda x: [x], lambda x: {"hidden": x}])
def test_an_activation_is_found_in_any_container(wrap):
    model = torch.nn.ModuleDict({"part": torch.nn.Identity()})
    Fault(target="activation", where="part", step=0).plant(model, lambda: 0, list)
    torch.testing.assert_close(
        [each for each in tree_leaves(model.part(wrap(torch.ones(2)))) if each is not None],
        [torch.tensor([torch.nan, 1])],
        equal_nan=True,
    )
