"""`check_parity`: checks its arguments, and hands them to `layers.py` or, for whole models, to `models.py`."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.compat.kernels import CudaOnCpu, counting_fp8
from guardtrain.errors import InputError
from guardtrain.numerics import rng
from guardtrain.numerics.blocks import unwrapped
from guardtrain.numerics.norms import all_sound
from guardtrain.parity.calling import Arguments, is_te_layer, is_written_in, te_layers_in
from guardtrain.parity.layers import Layers
from guardtrain.parity.models import compare_models
from guardtrain.parity.modes import MatmulFormat
from guardtrain.parity.noise import THRESHOLD
from guardtrain.parity.pair import Settings, WeightMap, as_weight_map
from guardtrain.parity.result import Parity

_MEMORY_BUDGET = 4 * 10**9
_WITHOUT_FP8 = "FP8 was turned off for this, and is not checked. DivergenceProbe judges it in training"


def check_parity(
    te_layer: nn.Module,
    my_block: nn.Module,
    example_input: Tensor | tuple[Any, ...],
    *,
    te_kwargs: Mapping[str, Any] | None = None,
    block_kwargs: Mapping[str, Any] | None = None,
    mapping: Mapping[str, str] | WeightMap | None = None,
    matmul: MatmulFormat | None = None,
) -> Parity:
    """Check that a Transformer Engine (TE) layer or model computes the same as yours, and name the arguments that
    are wrong.

    A wrong argument of TE's `TransformerLayer` rarely raises an error. It trains another model. This finds by
    experiment which weight of each side is which, so their names and layouts need not match. It measures the
    settings of both, such as norms, activation, mask, RoPE and dropout, and then compares outputs and
    gradients on the same weights. Each fix is tried before it is offered. Neither module is changed, and nor
    is the random state.

    Given whole models, it pairs their layers in order, and also compares the embedding, the final norm and the head.

    To run TE on a CPU, call `guardtrain.te_reference.install()` before importing it.

    Example:
        import transformer_engine.pytorch as te

        my_block = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        x = torch.randn(2, 16, 64)
        result = guardtrain.check_parity(te.TransformerLayer(64, 128, 4, device="cpu"), my_block, x)
        print(result)  # each difference, with the argument that ends it

        te_layer = te.TransformerLayer(64, 128, 4, device="cpu", **result.layer_fixes)
        assert guardtrain.check_parity(te_layer, my_block, x).agrees

    Args:
        te_layer: A `TransformerLayer`, one of TE's smaller modules, or a module or a whole model of yours around
            them. Both sides run on its device, in its dtype and in its train or eval mode. Dropout is compared only
            in train mode.
        my_block: What it is to replace. A Hugging Face decoder layer gets its positions and its mask by itself.
        example_input: A batch of hidden states or, for whole models, of their input. It may also be a tuple of
            positional arguments that begins with one.
        te_kwargs: Keyword arguments for the layer's `forward`, such as `rotary_pos_emb`.
        block_kwargs: Keyword arguments for the block's `forward`.
        mapping: A dict from the layer's parameter names to the block's, or a function that rearranges a dict
            of tensors. It is needed only if the weights cannot be paired by experiment. With tokens as the input, it
            has the names within one layer.
        matmul: "tf32" or "fp8", to allow for the rounding of such matrix products where they are not
            detected.

    Returns:
        A `Parity`, which prints as a report and is true if the two agree. It has `agrees`, the `differences`
        in words, the `fixes` as a dict of arguments, and your block's `weights` in the layer's layout.

    Raises:
        InputError: If a module does not run on the example, or the two are given in the wrong order.

    Limits:
        - A window or a loss of precision that begins beyond the example's length does not show. Use your
          training length.
        - TE and torch leave different values at padded positions. Compare without padding first.
        - A block with experts, cross-attention or low-rank projections needs a `mapping`, and only the mask
          of its cross-attention is named.
        - TE's FP8 is turned off for the comparison.
        - To keep comparing the two during training, use `DivergenceProbe`.
    """
    x: Any
    x, *rest = example_input if isinstance(example_input, tuple | list) and example_input else [example_input]
    is_model = _check_arguments(te_layer, my_block, x) and not (mapping and x.is_floating_point())
    settings = Settings(THRESHOLD, _MEMORY_BUDGET, as_weight_map(mapping), matmul=matmul)
    first = next(te_layer.parameters(), x)
    with (
        rng.forked(first.device),
        torch.inference_mode(False),
        nullcontext() if torch.cuda.is_available() else CudaOnCpu(),
        counting_fp8() as asked_for_fp8,
    ):
        # With as many samples as tokens, nothing would tell which way round a model holds them.
        is_square = is_model and x.shape[:1] == x.shape[1:2] != (1,) and not te_kwargs and not block_kwargs
        if is_square and all(
            isinstance(each, Tensor) and each.dtype == x.dtype and each.shape == x.shape for each in rest
        ):
            x, *rest = (each[:-1] for each in (x, *rest))
        hidden = x.detach().to(first.device, first.dtype if x.is_floating_point() else None)
        rest = [hidden if each is x else each for each in rest]
        # A block's other positional arguments mean nothing to TE's own `forward`.
        is_tes_own = is_written_in(unwrapped(te_layer), "transformer_engine")
        others: dict[str, Arguments] = {
            "live": ((*[hidden] * is_model, *([] if is_tes_own else rest)), dict(te_kwargs or {})),
            "reference": ((*[hidden] * is_model, *rest), dict(block_kwargs or {})),
        }
        if is_model:
            result = compare_models(te_layer, my_block, others, settings)
        else:
            result = Layers(te_layer, my_block, hidden, others, settings).compare()
    return replace(result, notes=(*result.notes, _WITHOUT_FP8)) if any(asked_for_fp8) else result


def _check_arguments(te_side: object, mine: object, x: object) -> bool:
    """Returns whether they are whole models."""
    if not isinstance(te_side, nn.Module) or not isinstance(mine, nn.Module):
        kinds = f"{type(te_side).__name__} and {type(mine).__name__}"
        raise InputError(
            f"check_parity takes two modules and then an input, but got {kinds}. Build each module first."
        )
    if is_te_layer(mine) and not is_te_layer(te_side):
        raise InputError("check_parity takes the TE layer first and your block second. Swap the two.")
    if any(isinstance(each, torch.jit.ScriptModule) for each in (te_side, mine)):
        raise InputError(
            "check_parity cannot rerun a scripted or traced module. Give it the one that was scripted."
        )
    if any(weight.is_meta for weight in te_side.parameters()):
        raise InputError(
            "check_parity runs both sides on the TE layer's weights, and it has none. Build it on a device."
        )
    layers = te_layers_in(te_side)
    in_one_layer = {weight for layer in layers[:1] for weight in layer.parameters()}
    has_more = any(weight.ndim > 1 and weight not in in_one_layer for weight in te_side.parameters())
    if (
        not isinstance(x, Tensor)
        or x.ndim < 2
        or not x.numel()
        or not (all_sound(x) if x.is_floating_point() else has_more)
    ):
        got = (
            f"a tensor of {x.dtype} with shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        )
        raise InputError(
            "check_parity needs finite hidden states as example_input, such as torch.randn(2, 128, hidden_size), or "
            f"for whole models their tokens, but got {got}."
        )
    return has_more and bool(layers or not x.is_floating_point())
