"""Block-scaled FP8, against a loop over the blocks."""

import math
import sys

import pytest
import torch

from guardtrain.errors import InputError

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
STRIP, TILE = 1, 128


def rounded(matrix, height, fp8=E4M3):
    """Each block of `height` x 128, rounded under the largest power of two that keeps it in range."""
    result = torch.zeros(matrix.shape)
    for top in range(0, matrix.shape[0], height):
        for left in range(0, matrix.shape[1], 128):
            place = slice(top, top + height), slice(left, left + 128)
            block = matrix.detach()[place].float()
            if amax := block.abs().max().item():
                scale = 2.0 ** math.floor(math.log2(torch.finfo(fp8).max / amax))
                result[place] = (block * scale).to(fp8).float() / scale
    return result


def uneven(*shape):
    """So uneven along both sides that a scale which strays to another block shows."""
    return torch.randn(shape) * torch.logspace(-4, 2, shape[-1]) * torch.logspace(-3, 3, shape[-2])[:, None]


@pytest.fixture
def quantizer(te):
    torch.manual_seed(0)
    dtypes = sys.modules["transformer_engine_torch"].DType

    def quantizer(height, fp8=E4M3, rowwise=True, columnwise=True):
        return te.Float8BlockQuantizer(
            dtypes.kFloat8E4M3 if fp8 == E4M3 else dtypes.kFloat8E5M2,
            rowwise=rowwise,
            columnwise=columnwise,
            block_scaling_dim=1 if height == STRIP else 2,
        )

    return quantizer


@pytest.mark.parametrize("shape", [(256, 128), (144, 304), (3, 6, 48)], ids=["whole", "partial", "small"])
@pytest.mark.parametrize("height", [STRIP, TILE], ids=["strips", "tiles"])
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=["e4m3", "e5m2"])
def test_tes_own_dequantizer_reads_both_copies(quantizer, shape, height, fp8):
    x = uneven(*shape)
    matrix = x.flatten(0, -2)
    by_rows = quantizer(height, fp8, columnwise=False)(x).dequantize()
    by_columns = quantizer(height, fp8, rowwise=False)(x).dequantize()
    assert torch.equal(by_rows, rounded(matrix, height, fp8).view(shape))
    assert torch.equal(by_columns, rounded(matrix.T, height, fp8).T.reshape(shape))


def test_a_block_whose_largest_value_fits_exactly_uses_the_whole_range(quantizer):
    amax = 448 * 2.0 ** torch.arange(-20, 20)
    blocks = quantizer(STRIP)(amax[:, None].repeat(1, 16))
    assert (blocks._rowwise_data.view(E4M3).float() == 448).all()


def test_zeros_and_nan_stay_in_their_place(quantizer):
    x = torch.randn(4, 256)
    x[0, :128] = 0
    want = rounded(x, STRIP)
    smallest = x[1].abs().argmin()
    x[1, smallest] = want[1, smallest] = math.nan
    torch.testing.assert_close(quantizer(STRIP)(x).dequantize(), want, rtol=0, atol=0, equal_nan=True)


def test_an_update_reaches_the_copies_that_share_the_buffers(quantizer):
    weight, new = quantizer(TILE).make_empty((144, 160), device="cpu"), uneven(144, 160)
    shared = weight.detach()
    weight.copy_(new)
    assert torch.equal(shared.dequantize(), rounded(new, TILE))


def test_each_product_of_a_linear_layer_has_its_blocks_along_its_sum(te):
    from transformer_engine.common.recipe import Float8BlockScaling

    torch.manual_seed(0)
    linear, x, dy = te.Linear(272, 144), uneven(160, 272).requires_grad_(), uneven(160, 144)
    with te.autocast(enabled=True, recipe=Float8BlockScaling()):
        y = linear(x)
    y.backward(dy)
    weight = rounded(linear.weight, TILE)
    for got, left, right in (
        (y, rounded(x, STRIP), weight.T),
        (x.grad, rounded(dy, STRIP), weight),
        (linear.weight.grad, rounded(dy.T, STRIP), rounded(x.T, STRIP).T),
    ):
        assert ((got - left @ right).abs() <= 1e-5 * (left.abs() @ right.abs())).all()
    torch.testing.assert_close(linear.bias.grad, dy.sum(0))


@pytest.mark.parametrize(
    ("width", "height", "rowwise", "fix"),
    [
        (24, STRIP, True, "Pad the inner size to a multiple of 16"),
        (32, TILE, True, "Give one block_scaling_dim=1"),
        (32, STRIP, False, "Quantize it with rowwise=True"),
    ],
    ids=["size", "two tiled", "no rows"],
)
def test_a_product_that_a_gpu_refuses_is_refused(quantizer, width, height, rowwise, fix):
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    weight = quantizer(TILE)(torch.randn(16, width))
    x = quantizer(height, rowwise=rowwise)(torch.randn(16, width))
    with pytest.raises(InputError, match=fix):
        general_gemm(weight, x, out_dtype=torch.float32)
