"""Models with a frozen part that is quantized, sparse or offloaded, as in QLoRA, a graph network or distillation."""

import math

import accelerate
import pytest
import torch
from torch import nn

from guardtrain import Fault, GuardedLoop, Recovery, default_guards
from tests.support.loops import LOOPS, LitNet, Net, Run


class Packed(torch.Tensor):
    """Like torchao's quantized weights, it claims to be fp32 and knows hardly any operation."""

    @staticmethod
    def __new__(cls, codes):
        packed = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        packed.codes = codes
        return packed

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(f"Packed does not support {function}")
        return cls(args[0].codes)


KINDS = {
    "subclass": lambda: Packed(torch.ones(4, 4, dtype=torch.int8)),
    "qint8": lambda: torch.quantize_per_tensor(torch.eye(4), 0.1, 0, torch.qint8),
    "fp4": lambda: torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    "coo": lambda: torch.eye(4).to_sparse(),
    "csr": lambda: torch.eye(4).to_sparse_csr(),
    "meta": lambda: torch.empty(4, device="meta"),
}


def holding(kind, is_weight):
    def add(model):
        holder = model.blocks[0]
        if is_weight:
            holder.odd = nn.Parameter(KINDS[kind](), requires_grad=False)
        else:
            holder.register_buffer("odd", KINDS[kind]())

    return add


def train(loop, change, **options):
    model = LitNet() if loop == "lightning" else Net()
    change(model)
    return Run(model=model, **options).under(loop)


def ordinary_state(run):
    return {k: value for k, value in run.model.state_dict().items() if "odd" not in k and not value.is_meta}


def assert_recovers_exactly(loop, change, change_oracle=lambda model: None):
    faults = [
        Fault(target="activation", where="blocks.1", step=2),
        Fault(target="activation", where="blocks.1", step=4, until=4, lasting=True),
        Fault(target="weight", where="last", step=10),
    ]
    run = train(loop, change, guards=[*faults, *default_guards(Recovery(snapshot_every_n_steps=4))])
    assert run.actions == [(2, "retry"), (4, "skip"), (10, "rollback")]
    assert [event["where"].split(".")[0] for event in run.events] == ["blocks", "blocks", "last"]
    oracle = train(loop, change_oracle, leave_out=run.left_out)
    torch.testing.assert_close(ordinary_state(run), ordinary_state(oracle), rtol=0, atol=0)
    return run


@pytest.mark.parametrize("is_weight", [True, False], ids=["weight", "buffer"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_of_the_model_is_recovered_exactly(kind, is_weight):
    assert_recovers_exactly("plain", holding(kind, is_weight))


@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop_takes_a_quantized_weight(loop):
    run = assert_recovers_exactly(loop, holding("qint8", is_weight=True))
    assert run.model.blocks[0].odd.is_quantized


def test_the_first_layer_may_be_offloaded():
    def offload(model):
        accelerate.cpu_offload(model.first.requires_grad_(False), "cpu")

    assert assert_recovers_exactly("plain", offload, offload).model.first.weight.is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_a_frozen_weight_that_can_be_read_is_restored_if_it_breaks_a_step(dtype):
    def add(model):
        model.odd = nn.Parameter(torch.ones(4).to(dtype), requires_grad=False)
        calls = iter(range(100))
        model.before_loss = lambda: next(calls) == 6 and model.odd.data.fill_(math.nan)
        model.last.register_forward_hook(lambda module, args, output: output * model.odd.float().mean())

    run = train("plain", add, guards=default_guards())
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
