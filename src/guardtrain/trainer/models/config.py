"""The shape of a Llama. Imports no torch, so that a mistake is reported at once."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from guardtrain.trainer.settings import Section

Rate = Annotated[float, Field(ge=0, lt=1)]
_NOT_FOR_OWN_CODE: dict[str | None, tuple[str, ...]] = {
    "block": ("te_kwargs", "te_last_kwargs"),
    "module": (
        "te_kwargs",
        "te_last_kwargs",
        "pretrained",
        "fp8",
        "loss_chunk_tokens",
        "activation_checkpointing",
    ),
}
"""The settings that would have no effect on a user's own block or module, and so are refused with one."""


class RopeScaling(Section):
    """Llama 3's stretch of the low RoPE frequencies, with Hugging Face's names."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("model.rope_scaling.high_freq_factor is below low_freq_factor. Swap the two.")
        return self


class ModelConfig(Section):
    """The `model` section of the trainer's config. `conf/config.yaml` describes each key."""

    key = "model"
    backend: Literal["native", "te"]
    pretrained: str | None
    vocab_size: PositiveInt
    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt
    head_dim: PositiveInt | None
    ffn_dim: PositiveInt
    norm_eps: PositiveFloat
    rope_base: PositiveFloat
    rope_scaling: RopeScaling | None
    tie_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    sliding_window: PositiveInt | None
    full_attention_layers: list[NonNegativeInt]
    logit_cap: PositiveFloat | None
    dropout: Rate
    attention_dropout: Rate
    init_std: PositiveFloat
    loss_chunk_tokens: PositiveInt | None
    activation_checkpointing: bool
    fp8: Literal["current", "delayed", "block"] | None
    te_kwargs: dict[str, Any]
    te_last_kwargs: dict[str, Any]
    block: dict[str, Any]
    module: dict[str, Any]
    check: bool

    @property
    def own_key(self) -> str | None:
        """`block` or `module`, if that key names a user's own code."""
        return next((key for key in ("block", "module") if getattr(self, key).get("_target_")), None)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def qkv_sizes(self) -> list[int]:
        """The rows of the fused weight that make queries, keys and values."""
        return [n * self.head_size for n in (self.n_heads, self.n_kv_heads, self.n_kv_heads)]

    def of_layer(self, index: int) -> Self:
        """The settings as one block sees them."""
        changes: dict[str, Any] = {"sliding_window": None} if index in self.full_attention_layers else {}
        return self.model_copy(
            update=changes | ({} if index == self.n_layers - 1 else {"te_last_kwargs": {}})
        )

    def architecture(self) -> dict[str, Any]:
        """The settings that decide which weights exist and their shapes."""
        names = ("vocab_size", "dim", "n_layers", "n_heads", "n_kv_heads", "head_size", "ffn_dim")
        return {name: getattr(self, name) for name in (*names, "tie_embeddings", "qk_norm")}

    @model_validator(mode="after")
    def _check_own_code(self) -> Self:
        for key in ("block", "module"):
            if len(spec := getattr(self, key)) > ("_target_" in spec) and not spec.get("_target_"):
                raise ValueError(f"model.{key} has arguments and no class. Set model.{key}._target_.")
        if self.block.get("_target_") and self.module.get("_target_"):
            raise ValueError("model.block and model.module are both set. Choose a block, or a whole model.")
        for name in _NOT_FOR_OWN_CODE.get(self.own_key, ()):
            if getattr(self, name):
                raise ValueError(
                    f"model.{name} has no effect on model.{self.own_key}. Unset it, and do that in your own code."
                )
        return self

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.own_key:  # the rules below are for our own blocks
            return self._check_fp8()
        if self.head_dim is None and self.dim % self.n_heads:
            raise ValueError(
                f"model.n_heads={self.n_heads} does not divide model.dim={self.dim}. "
                f"Choices: {_divisors(self.dim)}."
            )
        if self.n_heads % self.n_kv_heads:
            raise ValueError(
                f"model.n_kv_heads={self.n_kv_heads} does not divide model.n_heads={self.n_heads}. "
                f"Choices: {_divisors(self.n_heads)}."
            )
        if self.head_size % 2:
            raise ValueError(
                f"RoPE needs an even head size, not {self.head_size}. Change model.dim or model.n_heads."
            )
        if (last := max(self.full_attention_layers, default=0)) >= self.n_layers:
            raise ValueError(
                f"model.full_attention_layers has {last}, and the layers are 0 to {self.n_layers - 1}."
            )
        return self._check_fp8()

    def _check_fp8(self) -> Self:
        if self.fp8 and self.backend != "te":
            raise ValueError("model.fp8 needs model.backend=te. For native blocks, set model.fp8=null.")
        if self.fp8 and not self.own_key:
            self._check_fp8_widths()
        return self

    def _check_fp8_widths(self) -> None:
        """Block scaling asks no more than the others: its last block of 128 may be a partial one."""
        needs = f"model.fp8={self.fp8} needs widths in multiples of 16"
        for name, size in (("dim", self.dim), ("ffn_dim", self.ffn_dim)):
            if size % 16:
                raise ValueError(
                    f"{needs}, and model.{name} is {size}. Set model.{name}={size + -size % 16}."
                )
        for name, heads in (("n_heads", self.n_heads), ("n_kv_heads", self.n_kv_heads)):
            if heads * self.head_size % 16:
                raise ValueError(
                    f"{needs}, and model.{name}={heads} with heads of {self.head_size} makes "
                    f"{heads * self.head_size}. Set model.head_dim={self.head_size + -self.head_size % 16}."
                )


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, min(number, 128) + 1) if number % n == 0)
