"""Samples the attention logits of any model, and says which block each came from."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from guardtrain.compat.calls import in_eager_code
from guardtrain.core.guard import Run
from guardtrain.core.state import Model
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Hook, has_fused_path
from guardtrain.numerics.norms import send
from guardtrain.parity.modes import AttentionWatch
from guardtrain.shield import Shield


class AttentionLogits:
    def __init__(self, shield: Shield) -> None:
        self._shielded = partial(shield.wrap, "A hook that samples attention logits")
        self._seen: list[tuple[Tensor, str | None]] = []
        self._block: str | None = None

    @contextmanager
    def sampling(self, model: Model, uncompiled: bool = False) -> Iterator[None]:
        """Surrounds a pass. In compiled code only TE's attention is seen, unless the pass is `uncompiled`."""
        watch = AttentionWatch(lambda logit: self._seen.append((logit, self._block)))
        allowed = model.hookable()
        with ExitStack() as stack:
            for name, block in model.blocks.items():
                if block in allowed:
                    stack.enter_context(block.register_forward_pre_hook(Hook(partial(self._now_in, name))))
                    stack.enter_context(block.register_forward_hook(Hook(partial(self._now_in, None))))
            for module in allowed:
                if type(module).__name__ == "DotProductAttention":  # TE's, whose fused kernels are opaque
                    hook = Hook(self._shielded(partial(_show_te_attention, watch)))
                    stack.enter_context(module.register_forward_pre_hook(hook))
            if uncompiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if not any(map(has_fused_path, model.module.modules())):  # which the mode would make it leave
                stack.enter_context(in_eager_code(watch))
            yield

    def _now_in(self, block: str | None, *_: Any) -> None:
        self._block = block

    def peek(self, device: torch.device) -> Tensor | float:
        """This rank's largest logit so far, with no wait for the device."""
        logits = [send(shards.local(logit).float(), device) for logit, _ in self._seen]
        return torch.stack(logits).max() if logits else 0.0

    def largest(self) -> tuple[float, str | None] | None:
        """This rank's largest logit since the last call, with its block. None if there was no attention."""
        seen, self._seen = self._seen, []
        return max(((logit.item(), block) for logit, block in seen), key=lambda pair: pair[0], default=None)

    def of_all_ranks(self, run: Run) -> tuple[float, str | None] | None:
        """The same, of the finite ones. All ranks call this together."""
        seen = run.gather("Reading attention logits", self.largest).values()
        return max(
            (each for each in seen if each and math.isfinite(each[0])), key=lambda each: each[0], default=None
        )


@torch.no_grad()
def _show_te_attention(watch: AttentionWatch, module: Any, args: Any) -> None:
    # With packed QKV, TE passes None for these.
    if len(args) >= 2 and args[0] is not None and args[0].ndim == 4 and args[0].is_cuda:
        order = (1, 2, 0, 3) if module.qkv_format == "sbhd" else (0, 2, 1, 3)
        watch.look_at(args[0].permute(order), args[1].permute(order))
