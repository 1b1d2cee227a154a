"""Models with a frozen part that is quantized, sparse or offloaded, as in QLoRA, a graph network or distillation."""

import accelerate
import torch
from torch import nn

from guardtrain import Fault, Recovery, default_guards
from tests.support.loops import LitNet, Net, Run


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


def recovers(loop, root, change, change_oracle=lambda model: None):
    """Returns the model. All of its state that the oracle has too, and that holds values, must be the oracle's."""

    def train(name, change, **options):
        change(model := LitNet() if loop == "lightning" else Net())
        return Run(model=model, root=root / name, **options).under(loop)

    faults = [
        Fault(target="activation", where="blocks.1", step=2),
        Fault(target="activation", where="blocks.1", step=4, until=4, lasting=True),
        Fault(target="weight", where="last", step=10),
    ]
    run = train("faulty", change, guards=[*faults, *default_guards(Recovery(snapshot_every_n_steps=4))])
    assert run.actions == [(2, "retry"), (4, "skip"), (10, "rollback")]
    assert [event["where"].split(".")[0] for event in run.events] == ["blocks", "blocks", "last"]
    ours, theirs = (
        {
            name: value
            for name, value in each.model.state_dict().items()
            if "odd" not in name and not value.is_meta
        }
        for each in (run, train("oracle", change_oracle, leave_out=run.left_out))
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return run.model


def holding(kinds, loop, root):
    """Each of these `KINDS` is both a weight and a buffer."""

    def add(model):
        for kind in kinds:
            model.blocks[0].register_parameter(
                f"odd_{kind}", nn.Parameter(KINDS[kind](), requires_grad=False)
            )
            model.blocks[0].register_buffer(f"odd_{kind}_buffer", KINDS[kind]())

    assert recovers(loop, root, add).blocks[0].odd_qint8.is_quantized


def offloaded(root):
    def offload(model):
        accelerate.cpu_offload(model.first.requires_grad_(False), "cpu")

    assert recovers("plain", root, offload, offload).first.weight.is_meta
