"""Miniatures of the silent errors that TrainCheck collected, each with a twin that differs only by the fix.

An ordinary training script: python benchmarks/silent_errors_train.py NAME broken|healthy. Those of DDP and DeepSpeed
need two ranks, from torch.distributed.run.
"""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

STEPS, EPOCHS, BATCH, WIDTH, CLASSES = 120, 4, 32, 16, 4
RANK = int(os.environ.get("RANK", 0))
TEACHER = torch.randn(WIDTH, CLASSES, generator=torch.Generator().manual_seed(1234))

Batch = tuple[Tensor, Tensor]


def labelled(x: Tensor) -> Batch:
    return x, (x @ TEACHER).argmax(-1)


def batches(steps: int = STEPS, seed: int = RANK, shape: tuple[int, ...] = (BATCH,)) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        yield labelled(torch.randn(*shape, WIDTH, generator=generator))


def mlp() -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, CLASSES)
    )


def adam(module: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(module.parameters(), 3e-3)


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Iterable[Any],
    loss_fn: Callable[[nn.Module, Any], Tensor] = loss_of,
) -> None:
    model.train()
    for batch in data:
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


def fit_and_validate(model: nn.Module, shape: tuple[int, ...] = (BATCH,)) -> None:
    optimizer = adam(model)
    for epoch in range(EPOCHS):
        model.eval()
        with torch.no_grad():
            print(f"validation loss {sum(loss_of(model, b) for b in batches(4, 99, shape)) / 4:.3f}")
        fit(model, optimizer, batches(STEPS // EPOCHS, epoch, shape))


class SlicedBlock(nn.Module):
    """Megatron's layout: each rank has half of both matrices, and a whole copy of the layer norm."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Parameter(torch.randn(2, WIDTH, 32)[RANK].clone() / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(2, 32, CLASSES)[RANK].clone() / 8)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        if x.requires_grad:
            x.register_hook(summed_over_ranks)
        part = F.gelu(x @ self.up) @ self.down
        return summed_over_ranks(part) + (part - part.detach())  # the sum's value, with this part's gradient


def summed_over_ranks(tensor: Tensor) -> Tensor:
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


def deepspeed_1801(is_broken: bool) -> nn.Module:
    """DeepSpeed pull request 1801, from BLOOM. Imitated, in fp32, because DeepSpeed has the fix.

    Under tensor parallelism, only rank 0 counts a replicated weight in the gradient's norm. The same list was used for
    clipping, so the other ranks left their layer norms unclipped, and the copies drifted apart.
    """
    model = SlicedBlock()
    optimizer = adam(model)
    counted = list(model.parameters()) if RANK == 0 else [model.up, model.down]
    for batch in batches(seed=0):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        norm = summed_over_ranks(nn.utils.get_total_norm([p.grad for p in counted]) ** 2).sqrt()
        nn.utils.clip_grads_with_norm_(counted if is_broken else model.parameters(), 1.0, norm)
        optimizer.step()
    return model


def deepspeed_5794(is_broken: bool) -> nn.Module:
    """DeepSpeed issue 5794. Real.

    An expert's capacity follows from the rank's own number of tokens. With batches of different lengths, the ranks
    enter all_to_all with different shapes. The fix pads them to one length.
    """
    import deepspeed
    from deepspeed.moe.layer import MoE

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            expert = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
            self.moe, self.head = MoE(WIDTH, expert, num_experts=2, ep_size=2), nn.Linear(WIDTH, CLASSES)

        def forward(self, x: Tensor) -> Tensor:
            return self.head(x + self.moe(x)[0])

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile that
    model = Model()
    config = {"train_micro_batch_size_per_gpu": 4}
    engine = deepspeed.initialize(model=model, optimizer=adam(model), config=config)[0]
    for (x, y), length in zip(
        batches(shape=(4, 16)), np.random.default_rng(RANK).integers(8, 17, STEPS), strict=True
    ):
        x[:, length:], y[:, length:] = 0, -100
        engine.backward(loss_of(engine, (x[:, :length], y[:, :length]) if is_broken else (x, y)))
        engine.step()
    return model


def lightning_thunder_725(is_broken: bool) -> nn.Module:
    """Lightning Thunder issue 725. Imitated, without Thunder.

    The compiler applied autocast only to torch's own functions, so a linear layer that was written with its primitives
    stayed in fp32. That costs time and memory.
    """

    class PrimitiveLinear(nn.Linear):
        def forward(self, x: Tensor) -> Tensor:
            with torch.autocast("cpu", torch.bfloat16, enabled=not is_broken):
                return super().forward(x)

    model = mlp()
    model[0] = PrimitiveLinear(WIDTH, 32)
    fit(model, adam(model), batches(), torch.autocast("cpu", torch.bfloat16)(loss_of))
    return model


def mmpretrain_702(is_broken: bool) -> nn.Module:
    """MMPreTrain issue 702. The backbone is imitated, and DDP is real.

    The backbone froze its first stages in train(), which is called after DDP has wrapped it. DDP then waits for
    gradients that never come, and raises an error in the second step.
    """

    class Backbone(nn.Sequential):
        def train(self, mode: bool = True) -> "Backbone":
            self[0].requires_grad_(False)
            return super().train(mode)

    model = Backbone(*mlp())
    if not is_broken:
        model[0].requires_grad_(False)
    fit(DistributedDataParallel(model), adam(model), batches())
    return model


def pytorch_51800(is_broken: bool) -> nn.Module:
    """PyTorch issue 51800. Real.

    spectral_norm estimates the norm only in training mode. Before the first such call it divides by a product of
    random vectors, so the validation that comes before training sees huge outputs.
    """
    model = mlp()
    for layer in model[::2]:
        nn.utils.spectral_norm(layer)
    if not is_broken:
        model(torch.zeros(1, WIDTH))
    fit_and_validate(model)
    return model


def pytorch_104336(is_broken: bool) -> nn.Module:
    """PyTorch issue 104336. Real, with a trip to another dtype for the trip to another device.

    Either trip gives the weights new gradient accumulators. DDP's hooks stay on the old ones, so the ranks stop
    averaging their gradients. The fix wraps the model after the trip.
    """
    model = mlp()
    if is_broken:
        wrapped = DistributedDataParallel(model).double().float()
    else:
        wrapped = DistributedDataParallel(model.double().float())
    fit(wrapped, adam(model), batches())
    return model


def pytorch_115607(is_broken: bool) -> nn.Module:
    """PyTorch issue 115607. Imitated, because Dynamo has the fix.

    Dynamo compiled the optimizer's step for an iteration without gradients, and did not guard on that. It kept using
    the empty step, so no weight moved again.
    """

    class UnguardedAdam(torch.optim.Adam):
        is_empty = False

        def _init_group(self, group: dict[str, Any], *lists: Any) -> bool:
            self.is_empty |= all(p.grad is None for p in group["params"])
            return False if self.is_empty else super()._init_group(group, *lists)

    model = mlp()
    optimizer = UnguardedAdam(model.parameters(), 3e-3) if is_broken else adam(model)
    for step, batch in enumerate(batches()):
        optimizer.zero_grad()
        if step != 3:
            loss_of(model, batch).backward()
        optimizer.step()
    return model


def pytorch_forum_84911(is_broken: bool) -> nn.Module:
    """PyTorch forum thread 84911. Real. The thread's oversized images are left out.

    The optimizer holds only the new head, which is frozen with the rest. The batch norms still want gradients, so
    backward runs, and nothing is learned. The fix thaws the head, and leaves the batch norms as they are.
    """
    model = mlp().insert(1, nn.BatchNorm1d(32))
    optimizer = adam(model[-1])
    model.requires_grad_(False)
    model[1].requires_grad_(True)
    model[-1].requires_grad_(not is_broken)
    fit(model, optimizer, batches())
    return model


def stackoverflow_60335387(is_broken: bool) -> nn.Module:
    """Stack Overflow question 60335387. Real.

    Nothing calls zero_grad, so each update uses the sum of all gradients so far.
    """
    model = mlp()
    optimizer = adam(model)
    for batch in batches():
        if not is_broken:
            optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def stackoverflow_67180955(is_broken: bool) -> nn.Module:
    """Stack Overflow question 67180955. Imitated, by undoing the seeding that DataLoader has had since torch 1.9.

    Forked workers inherit NumPy's random state. So all of them draw the same samples, and again in each epoch.
    """
    signal = torch.randn(100_000)

    class RandomCrops(Dataset):
        def __len__(self) -> int:
            return BATCH * STEPS // EPOCHS

        def __getitem__(self, index: int) -> Batch:
            start = np.random.randint(len(signal) - WIDTH)
            return labelled(signal[start : start + WIDTH])

    inherited = np.random.get_state()
    start = (lambda _: np.random.set_state(inherited)) if is_broken else None
    loader = DataLoader(
        RandomCrops(), BATCH, num_workers=2, worker_init_fn=start, multiprocessing_context="fork"
    )
    model = mlp()
    optimizer = adam(model)
    for _ in range(EPOCHS):
        fit(model, optimizer, loader)
    return model


def transformers_17877(is_broken: bool) -> nn.Module:
    """Transformers pull request 17877. Imitated on the real GPT-2, which has the fix.

    Each module drew the residual projections of all its descendants, so they were drawn once for each ancestor. That
    costs time at the start, and the weights have the right distribution.
    """
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    for module in model.modules():
        for name, weight in module.named_parameters():
            if name.endswith("c_proj.weight") if is_broken else name == "c_proj.weight":
                nn.init.normal_(weight, std=config.initializer_range / (2 * config.n_layer) ** 0.5)
    texts = (torch.randint(64, (STEPS, 8, 1)) + torch.arange(16)) % 64
    fit(model, adam(model), texts, lambda model, tokens: model(tokens, labels=tokens).loss)
    return model


def transformers_33844(is_broken: bool) -> nn.Module:
    """Transformers pull request 33844. Imitated with torch's attention, because FlashAttention needs a GPU.

    M2M100 passed its dropout rate to the attention kernel in eval mode too, so validation was random.
    """

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

        def forward(self, x: Tensor) -> Tensor:
            dropout = 0.1 if self.training or is_broken else 0.0
            return x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), dropout_p=dropout)

    model = mlp().insert(0, Attention())
    fit_and_validate(model, shape=(4, 8))
    return model


def transformers_34204(is_broken: bool) -> nn.Module:
    """Transformers issue 34204. Imitated, because Pixtral's processor has the fix.

    The processor took a list of images for those of one sample, and zipped that with the texts. So it returned only
    the first sample of each batch.
    """

    def collate(samples: list[Batch]) -> Batch:
        images, texts = zip(*samples, strict=True)
        by_sample = [images] if is_broken else [[image] for image in images]
        pairs = [(own[0], text) for own, text in zip(by_sample, texts, strict=False)]
        return torch.stack([image for image, _ in pairs]), torch.stack([text for _, text in pairs])

    samples = torch.utils.data.TensorDataset(*labelled(torch.randn(STEPS * BATCH, WIDTH)))
    model = mlp()
    fit(model, adam(model), DataLoader(samples, BATCH, collate_fn=collate))
    return model


def x_jxmnop_ddp_out_of_sync(is_broken: bool) -> nn.Module:
    """Post 1778520637193240892 of jxmnop on X. Real.

    The loss calls the module inside DDP's wrapper. DDP averages gradients only after its own forward, so each rank
    trains a model of its own.
    """
    wrapped = DistributedDataParallel(mlp())
    fit(wrapped.module if is_broken else wrapped, adam(wrapped), batches())
    return wrapped.module


RUNS = {
    run.__name__.replace("_", "-"): run
    for run in (
        deepspeed_1801,
        deepspeed_5794,
        lightning_thunder_725,
        mmpretrain_702,
        pytorch_51800,
        pytorch_104336,
        pytorch_115607,
        pytorch_forum_84911,
        stackoverflow_60335387,
        stackoverflow_67180955,
        transformers_17877,
        transformers_33844,
        transformers_34204,
        x_jxmnop_ddp_out_of_sync,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RUNS)
    parser.add_argument("variant", choices=["broken", "healthy"])
    options = parser.parse_args()
    torch.manual_seed(0)
    np.random.seed(0)
    if "RANK" in os.environ:
        dist.init_process_group("gloo", timeout=timedelta(seconds=60))  # so that a hang ends
    RUNS[options.name](options.variant == "broken")
    if dist.is_initialized():
        dist.destroy_process_group()
