"""Tiny, randomly initialised transformers models of many architectures, each with a batch to train it on."""

import contextlib
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

# A model type with several heads gets the first of these that works.
KINDS = ("SPEECH_SEQ_2_SEQ", "CTC", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM", "MASKED_LM", "IMAGE_CLASSIFICATION")
_PAD, _MASK, _FIRST_ORDINARY, _VOCABULARY = 1, 4, 10, 100
_SIZES = {
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers attn_layer_offset
        num_sparse_encoder_layers num_sparse_decoder_layers""",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers num_experts_per_tok moe_topk
        moe_k num_experts_per_token attn_layer_period encoder_sparse_step decoder_sparse_step""",
    4: """num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_key_value_heads encoder_num_attention_heads decoder_num_attention_heads
        linear_num_key_heads linear_num_value_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_heads rotary_dim num_conv_pos_embedding_groups""",
    8: """head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim
        linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_n_heads mamba_num_heads
        chunk_size mamba_chunk_size linear_head_dim""",
    16: "kv_lora_rank q_lora_rank hidden_size_per_layer_input entity_emb_size attention_window",
    32: "hidden_size d_model n_embd emb_dim dim embed_dim embedding_size word_embed_proj_dim",
    48: """intermediate_size ffn_dim d_ff dff d_inner n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dim_ff
        first_dense_intermediate_size""",
    64: "image_size",
    _VOCABULARY: """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input
        entity_vocab_size""",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
# Where these default to None, the model has no fallback, or derives a size that is too large.
_REQUIRED = ("head_dim", "vocab_size", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_PER_STAGE = {"hidden_sizes": 32, "embed_dims": 32, "conv_dim": 16, "depths": 1, "num_heads": 4}
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "whisper": {"max_source_positions": 30},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


def _candidates() -> dict[str, tuple[str, str]]:
    """The kind and the model type of each class name."""
    found: dict[str, tuple[str, str]] = {}
    for kind in KINDS:
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").items():
            found.setdefault(name if isinstance(name, str) else name[0], (kind, model_type))
    del found["XLNetLMHeadModel"]  # it sees its own labels unless it is given permutation masks
    return found


def _shrunk(config: Any) -> dict[str, Any]:
    """Constructor arguments rather than attributes, so that the config derives its other sizes again."""
    small: dict[str, Any] = {}
    kinds: dict[str, list[str]] = {}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            small[key] = {"model_type": value.model_type, **_shrunk(value)}
        elif key in _SMALL and not isinstance(value, list | tuple) and (value or key in _REQUIRED):
            small[key] = _SMALL[key]
        elif key in _PER_STAGE and isinstance(value, list | tuple):
            small[key] = [_PER_STAGE[key]] * len(value)
        elif key.endswith(("token_id", "token_index")) and value is not None:
            small[key] = {"pad": _PAD, "bos": 0, "eos": 2, "dec": 0, "mas": _MASK}.get(key[:3], 5)
        elif key.endswith(("layer_types", "block_type", "block_types")) and value:
            kinds[key] = list(dict.fromkeys(value))
    # Hybrids keep one layer of each kind.
    depth = max([2, *map(len, kinds.values())])
    small |= {key: (each[:1] * depth + each)[-depth:] for key, each in kinds.items()}
    if depth > 2 and "num_hidden_layers" in small:
        small["num_hidden_layers"] = depth
    heads = vars(config).get("num_attention_heads") or 0
    if (vars(config).get("num_key_value_heads") or heads) < heads:
        small["num_key_value_heads"] = 2  # grouped queries stay grouped
    return small | {"pad_token_id": _PAD} | _EXCEPTIONS.get(config.model_type, {})


def _tokens(length: int, side: str) -> tuple[Tensor, Tensor]:
    real = torch.arange(length) < torch.tensor([[length], [length - 3], [length - 5]])
    real = real.flip(1) if side == "left" else real
    return torch.randint(_FIRST_ORDINARY, _VOCABULARY, real.shape).where(real, _PAD), real


def _batch(kind: str, model: Any, side: str) -> dict[str, Tensor]:
    if kind == "IMAGE_CLASSIFICATION":
        return {"pixel_values": torch.randn(3, 3, 64, 64), "labels": torch.tensor([0, 1, 0])}
    ids, real = _tokens(14, side)
    text = {"input_ids": ids, "attention_mask": real.long()}
    if kind == "CAUSAL_LM":
        # GIT's loss drops the image's positions whether or not there is an image.
        image = {"pixel_values": torch.randn(3, 3, 64, 64)} if model.config.model_type == "git" else {}
        return text | image | {"labels": ids.where(real, -100)}
    if kind == "MASKED_LM":
        rank = torch.rand(ids.shape).where(real, 2).argsort().argsort()
        hidden = rank < (0.3 * real.sum(1, keepdim=True)).round()
        return text | {"input_ids": ids.where(~hidden, _MASK), "labels": ids.where(hidden, -100)}
    # Decoders take no mask here, so their labels are always padded on the right.
    targets, kept = _tokens(9, "right")
    labels = targets.where(kept, -100)
    if kind == "SEQ_TO_SEQ_CAUSAL_LM":
        return text | {"labels": labels}
    shape = (3, 80, 60) if model.main_input_name == "input_features" else (3, 8000)
    return {model.main_input_name: torch.randn(shape), "labels": labels}


# Importing some models, such as GPT-Neo, looks for attention kernels on the hub.
@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
def build(name: str, side: str = "right") -> tuple[nn.Module, dict[str, Tensor]]:
    """The model, seeded and in train mode, and a batch whose text is padded on `side`."""
    kind, _ = _candidates()[name]
    model_class = getattr(transformers, name)
    default = model_class.config_class()
    arguments = _shrunk(default)
    if kind == "CAUSAL_LM":
        arguments["is_decoder"] = True
    elif default.is_encoder_decoder:
        arguments["decoder_start_token_id"] = 0
    with torch.device("meta"):
        size = sum(p.numel() for p in model_class(type(default)(**arguments)).parameters())
    if size >= 2_000_000:
        raise ValueError(f"{name} still has {size:,} parameters")
    transformers.set_seed(0)
    model = model_class(type(default)(**arguments)).float().train()
    return model, _batch(kind, model, side)


def names() -> list[str]:
    """One class name for each model type that builds and trains under the installed release."""
    working: dict[str, str] = {}
    for name, (_, model_type) in _candidates().items():
        if model_type not in working:
            with contextlib.suppress(Exception):
                model, batch = build(name)
                loss = model(**batch).loss
                loss.backward()
                if loss.isfinite() and any(p.grad is not None and p.grad.any() for p in model.parameters()):
                    working[model_type] = name
    return list(working.values())
