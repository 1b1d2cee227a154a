"""TE's own modules on the reference kernels, against torch's autograd."""

import sys

import pytest
import torch
import torch.nn.functional as F

from guardtrain.errors import InputError

ACTIVATIONS = {
    ("silu", "swiglu"): F.silu,
    ("gelu", "geglu"): lambda x: F.gelu(x, approximate="tanh"),
    ("qgelu", "qgeglu"): lambda x: x * torch.sigmoid(1.702 * x),
    ("relu", "reglu"): F.relu,
    ("srelu", "sreglu"): lambda x: F.relu(x) ** 2,
}


def assert_same_function(ours, theirs, inputs, tolerance=1e-5):
    weight = torch.randn_like(theirs)
    for got, want in zip(
        *([y, *torch.autograd.grad(y, inputs, weight)] for y in (ours, theirs)), strict=True
    ):
        assert (got - want).norm() / want.norm() < tolerance


@pytest.mark.parametrize("name", [name for pair in ACTIVATIONS for name in pair])
@pytest.mark.parametrize("norm", ["RMSNorm", "LayerNorm"])
def test_norms_gemm_and_activations(te, name, norm):
    torch.manual_seed(0)
    mlp = te.LayerNormMLP(
        16, 32, normalization=norm, activation=name, zero_centered_gamma=True, bias=norm == "LayerNorm"
    )
    for parameter in mlp.parameters():
        torch.nn.init.normal_(parameter, 0, 0.3)
    x, gain = torch.randn(2, 5, 16, requires_grad=True), 1 + mlp.layer_norm_weight
    biases = (mlp.fc1_bias, mlp.fc2_bias) if norm == "LayerNorm" else (None, None)
    normed = (
        F.rms_norm(x, (16,), gain, 1e-5)
        if norm == "RMSNorm"
        else F.layer_norm(x, (16,), gain, mlp.layer_norm_bias)
    )
    hidden = F.linear(normed, mlp.fc1_weight, biases[0])
    function = next(function for pair, function in ACTIVATIONS.items() if name in pair)
    hidden = function(hidden[..., :32]) * hidden[..., 32:] if name.endswith("glu") else function(hidden)
    assert_same_function(mlp(x), F.linear(hidden, mlp.fc2_weight, biases[1]), [x, *mlp.parameters()])


def test_glu_gates_with_a_sigmoid(te):
    torch.manual_seed(0)
    kernels, x, dy = sys.modules["transformer_engine_torch"], torch.randn(3, 16), torch.randn(3, 8)
    y, backward = torch.func.vjp(lambda x: x[:, :8].sigmoid() * x[:, 8:], x)
    torch.testing.assert_close([kernels.glu(x, None), kernels.dglu(dy, x, None)], [y, *backward(dy)])


@pytest.mark.parametrize("names", ACTIVATIONS, ids=lambda names: names[0])
@pytest.mark.parametrize("in_fp8", [False, True], ids=["plain", "fp8"])
def test_the_fused_bias_gradient_is_summed_before_the_cast_to_fp8(te, names, in_fp8):
    torch.manual_seed(0)
    kernels, x, dy = sys.modules["transformer_engine_torch"], torch.randn(2, 8, 16), torch.randn(2, 8, 16)
    quantizer = te.Float8Quantizer(torch.full((1,), 4.0), torch.zeros(1), kernels.DType.kFloat8E4M3)
    bias_grad, dx = getattr(kernels, f"dbias_d{names[0]}")(dy, x, quantizer if in_fp8 else None)
    _, backward = torch.func.vjp(lambda x, bias: ACTIVATIONS[names](x + bias), x, torch.zeros(16))
    want_dx, want_bias_grad = backward(dy)
    if in_fp8:
        torch.testing.assert_close(quantizer.amax[0], want_dx.abs().max())
        dx, want_dx = dx.dequantize(), (want_dx * 4).to(torch.float8_e4m3fn).float() / 4
    torch.testing.assert_close([bias_grad, dx], [want_bias_grad, want_dx])


def test_a_layer_with_biases_and_dropout_gives_the_same_bits_at_every_call(te):
    """Under TorchScript, the first call of TE's fused dropout rounds differently from the later ones."""
    torch.manual_seed(0)
    layer = te.TransformerLayer(32, 64, 2, params_dtype=torch.float16)
    x = torch.randn(16, 2, 32, dtype=torch.float16, requires_grad=True)
    gradients = []
    for _ in range(4):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(layer(x).float().square().sum(), x)
    assert all(torch.equal(each, gradients[0]) for each in gradients)


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_matches_tes_unfused_code(te, layout, interleaved):
    from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb

    x, angles = (
        torch.randn(6, 6, 2, 16, requires_grad=True),
        RotaryPositionEmbedding(8, interleaved=interleaved)(6),
    )
    fused, unfused = (
        apply_rotary_pos_emb(x, angles, layout, interleaved=interleaved, fused=f) for f in (True, False)
    )
    assert_same_function(fused, unfused, [x])


@pytest.mark.parametrize("recipe", ["DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling"])
def test_fp8_has_the_error_of_fp8(te, recipe):
    from transformer_engine.common import recipe as recipes

    torch.manual_seed(0)
    linear, x = te.Linear(32, 32), torch.randn(16, 32, requires_grad=True)
    with te.autocast(enabled=True, recipe=getattr(recipes, recipe)()):
        y = linear(x)
    exact = F.linear(x, linear.weight, linear.bias)
    assert (y - exact).norm() / exact.norm() > 0.01
    assert_same_function(y, exact, [x, linear.weight], tolerance=0.1)


def test_a_missing_kernel_is_a_one_line_error(te):
    with pytest.raises(
        InputError, match=r"^Transformer Engine's \w+ has no CPU reference kernel\. Run on a GPU.*$"
    ):
        te.MXFP8Quantizer(te.Float8Quantizer(torch.ones(1), torch.ones(1), 7).dtype)(torch.randn(32, 32))


def test_torch_is_not_patched(te):
    assert torch.cuda.is_available.__module__ == "torch.cuda"
    assert torch.bmm is torch._C._VariableFunctions.bmm
    assert not torch.zeros(1).is_cuda
