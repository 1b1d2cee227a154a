"""The hand-written backward passes, against autograd on the plain formulas."""

import pytest
import torch
import torch.nn.functional as F

from guardtrain.trainer.models.fused import rms_norm, swiglu


def plain_swiglu(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


CASES = {
    "swiglu": (lambda x, gain: swiglu(x * gain), lambda x, gain: plain_swiglu(x * gain)),
    "rms norm": (lambda x, gain: rms_norm(x, gain, 1e-2), lambda x, gain: F.rms_norm(x, [12], gain, 1e-2)),
}


@pytest.mark.parametrize("shape", [(12,), (5, 12), (2, 3, 4, 12), (0, 12)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_the_same_and_the_gradients_differ_by_rounding(name, dtype, shape):
    torch.manual_seed(0)
    inputs = [torch.randn(size, dtype=dtype, requires_grad=True) for size in (shape, 12)]
    ours, plain = (function(*inputs) for function in CASES[name])
    assert torch.equal(ours, plain)
    grad = torch.randn_like(plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(plain, inputs, grad)
    )


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_and_transforms_are_those_of_the_plain_formula(name):
    torch.manual_seed(0)
    inputs = tuple(torch.randn(size, dtype=torch.float64) for size in ((5, 12), 12))

    def results(function):
        _, product = torch.autograd.functional.hvp(lambda *x: function(*x).sin().sum(), inputs, inputs)
        return product, torch.func.vmap(torch.func.jacrev(function), (0, None))(*inputs)

    torch.testing.assert_close(*map(results, CASES[name]))
