"""The audit on two real ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import guardtrain
from guardtrain.numerics.shards import local
from tests.auditing.parts import Block, Model, attend, cubing, language, text, told
from tests.support.ranks import run_on_ranks


def wrapped(kind, second=None):
    torch.manual_seed(0)
    model = Model(second and second())
    if kind == "ddp":
        return language(DistributedDataParallel(model), text(seed=dist.get_rank()))
    for unit in (*model.blocks, model):
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return language(model, text(seed=dist.get_rank()))


def training_is_the_same_after_a_clean_audit(kind, root):
    def train(audit_at):
        model, loss_fn, tokens = wrapped(kind)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            if step in audit_at:
                report = guardtrain.audit(model, loss_fn, tokens)
                assert report.ok and {"derivative", "later tokens"} <= {*report.checked}, report
                assert "raised" not in str(report), report
            loss_fn(tokens).backward()
            optimizer.step()
        return [local(weight) for weight in model.parameters()]

    assert all(map(torch.equal, train([]), train([0, 2])))


def all_ranks_get_the_findings(kind, root):
    report = guardtrain.audit(*wrapped(kind, lambda: Block(attend, cubing(0.5))))
    assert told(report) == [("derivative", "blocks.1.activation"), ("later tokens", "blocks.1.mix")], report
    report = guardtrain.audit(*wrapped(kind, lambda: Block(activation=torch.Tensor.detach)))
    assert told(report) == [("no gradient", "blocks.1.up.weight")], report


def a_pass_that_fails_on_one_rank_is_not_checked(root):
    model, loss_fn, tokens = wrapped("ddp")

    def failing(tokens):
        assert model.module.training or dist.get_rank() == 0
        return loss_fn(tokens)

    report = guardtrain.audit(model, failing, tokens)
    assert "on rank 1" in report.not_checked["dropout in eval"] and "derivative" in report.checked, report


SCENARIOS = {"a_pass_that_fails_on_one_rank_is_not_checked": a_pass_that_fails_on_one_rank_is_not_checked} | {
    f"{scenario.__name__}-{kind}": partial(scenario, kind)
    for kind in ("ddp", "fsdp")
    for scenario in (training_is_the_same_after_a_clean_audit, all_ranks_get_the_findings)
}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks("tests.auditing.test_ranks:SCENARIOS")


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(results, name):
    assert results[name] == "ok", results[name]
