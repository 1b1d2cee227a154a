"""Each way of dividing a model and its optimizer between two ranks, as set-ups of a `Trial`."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import guardtrain
from guardtrain.errors import InputError
from tests.scripts.trial import (
    BAD_ACTIVATION,
    CLIP,
    STEPS,
    Layer,
    Tower,
    Trial,
    acted,
    batch,
    check,
    check_faults,
    loss_on,
    lost_updates,
    rank,
    same,
)
from tests.support.cli import events, summary
from tests.support.toy import fit


def summed(tensor):
    dist.all_reduce(total := tensor.detach().clone())
    return total


def clip_parts(own, replicated=()):
    """As a framework does where the ranks hold different weights."""
    mine, everyones = (
        get_total_norm([w.grad for w in each if w.grad is not None]) for each in (own, replicated)
    )
    norm = (summed(mine**2) + everyones**2).sqrt()
    clip_grads_with_norm_([*own, *replicated], CLIP, norm)
    return norm


def train(trial, model, clip=None, optimizer=None, part=None):
    optimizer = optimizer or trial.adamw(model.parameters())
    for step in trial.steps(model, optimizer):
        optimizer.zero_grad()
        (loss := loss_on(model, step, rank() if part is None else part)).backward()
        norm = clip() if clip else clip_grad_norm_(model.parameters(), CLIP)
        trial.note(loss, norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        optimizer.step()


def ddp(trial):
    train(trial, nn.parallel.DistributedDataParallel(trial.watch(Tower()), gradient_as_bucket_view=True))


def reducing_by_hand(trial):
    def clip():
        for weight in model.parameters():
            weight.grad = summed(weight.grad) / 2
        return clip_grad_norm_(model.parameters(), CLIP)

    train(trial, model := trial.watch(Tower()), clip)


def in_fsdp1(model, layer=Layer, **options):
    policy = ModuleWrapPolicy([layer])
    return fsdp.FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options
    )


def fsdp1(trial, **options):
    model = in_fsdp1(trial.watch(Tower()), **options)
    train(trial, model, lambda: model.clip_grad_norm_(CLIP))


def fsdp2(trial):
    model = trial.watch(Tower())
    for module in (*model.layers, model):
        fsdp.fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    train(trial, model)


def sequence_parallel(trial):
    """The gradients of the first layer are sums over the ranks, which nobody has added up yet."""
    model = trial.watch(Tower())
    plan = {
        "first": parallel.SequenceParallel(sequence_dim=0),
        "layers": parallel.PrepareModuleInput(
            input_layouts=Shard(0), desired_input_layouts=Replicate(), use_local_output=True
        ),
    }
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)

    def norm():
        return get_total_norm([getattr(w.grad, "full_tensor", w.grad.clone)() for w in model.parameters()])

    def forward(x, own=model.forward):
        return own(x.chunk(2)[rank()])

    model.forward = forward
    train(trial, model, norm, trial.updating(torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)), 0)


class Sliced(Layer):
    """Each rank has half of the hidden units. The halves of the bias begin equal, and are no copies."""

    def __init__(self):
        super().__init__()
        self.wide.weight = nn.Parameter(self.wide.weight.detach().chunk(2)[rank()].clone())
        self.wide.bias = nn.Parameter(torch.zeros(12))
        self.narrow.weight = nn.Parameter(self.narrow.weight.detach().chunk(2, 1)[rank()].clone())
        self.narrow.bias = None

    def branch(self, x):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(summed)
        mine = super().branch(x)
        return mine + (summed(mine) - mine.detach())


def slices(trial):
    model = trial.watch(Tower(Sliced))
    whole = [*model.first.parameters(), *model.last.parameters()]
    train(trial, model, lambda: clip_parts(list(model.layers.parameters()), whole), part=0)


class Experts(Sliced):
    """The ranks' weights do not even have the same names."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({str(rank()): nn.Sequential(self.wide, nn.Tanh(), self.narrow)})
        del self.wide, self.narrow

    def __getattr__(self, name):
        places = {"wide": 0, "narrow": 2}
        if name in places and "experts" in self._modules:
            return self.experts[str(rank())][places[name]]
        return super().__getattr__(name)


def experts(trial):
    model = trial.watch(Tower(Experts))
    whole = [*model.first.parameters(), *model.last.parameters()]
    train(trial, model, lambda: clip_parts(list(model.layers.parameters()), whole), part=0)


def with_leftovers(*args, empty=torch.empty_strided, **options):
    return empty(*args, **options).detach().fill_(1e38).requires_grad_(options.get("requires_grad", False))


@mock.patch("torch.empty_strided", with_leftovers)
def pipeline(trial):
    """torch infers a stage's shapes from a pass over unwritten memory, whose leftovers must not be logged as drift."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = Tower()
    if rank() == 0:
        model.layers, model.last = model.layers[:1], nn.Identity()
    else:
        model.first, model.layers = nn.Identity(), model.layers[1:]
    trial.watch(model, f"layers.{rank()}")
    schedule = Schedule1F1B(PipelineStage(model, rank(), 2, torch.device("cpu")), 4, loss_fn=F.mse_loss)
    optimizer = trial.adamw(model.parameters())
    for step in trial.steps(model, optimizer):
        (x, y), losses = batch(step), []
        optimizer.zero_grad()
        schedule.step(target=y, losses=losses) if rank() else schedule.step(x)
        trial.note(sum(losses) / 4 if losses else None, clip_parts(list(model.parameters())))
        optimizer.step()


def deepspeed_config(stage, dtype=torch.float32):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile that
    buckets = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000, "param_persistence_threshold": 0}
    return {
        "zero_optimization": {"stage": stage, **buckets},
        "bf16": {"enabled": dtype == torch.bfloat16},
        "gradient_clipping": CLIP,
        "train_micro_batch_size_per_gpu": 16,
    }


def in_deepspeed(model, optimizer, stage, dtype=torch.float32, micro_batches=1):
    import deepspeed

    config = deepspeed_config(stage, dtype) | {"gradient_accumulation_steps": micro_batches}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[:2]


def zero(trial, stage, dtype=torch.float32):
    model = trial.watch(Tower())
    engine, optimizer = in_deepspeed(model, trial.adamw(model.parameters()), stage, dtype, 2)
    for step in trial.steps(engine, optimizer):
        total = 0
        for part in range(2):
            engine.backward(loss := loss_on(engine, step, 2 * rank() + part, dtype))
            engine.step()
            total += loss / 2
        trial.note(total, engine.get_global_grad_norm())


def guarded_loop(trial, kind):
    """Here the first fault is retried."""
    model, options = trial.watch(Tower()), {}
    if kind == "fsdp1":
        model = in_fsdp1(model)
        optimizer = trial.adamw(model.parameters())
    else:
        model, optimizer = in_deepspeed(model, trial.adamw(model.parameters()), kind)
        options = {"backward": model.backward}
    update, folder, trial.folder = model.step if options else optimizer.step, trial.folder, None

    def loss_fn(step):
        return loss_on(model, step, rank())

    loop = folder and trial.guarding.enter_context(
        guardtrain.GuardedLoop(model, optimizer, loss_fn, folder, **options)
    )
    for step in trial.steps(model, optimizer):
        if not loop:
            optimizer.zero_grad()
            options.get("backward", torch.Tensor.backward)(loss_fn(step))
        if not loop or loop.forward_backward(step).ok:
            update()


def recovers_exactly(setup, folder, first):
    faulty = Trial(folder, 1, finds=False).run(setup)
    assert [(e["action"], e["ranks"]) for e in acted(folder)] == [(first, [1]), ("rollback", [1])], acted(
        folder
    )
    lost = lost_updates(folder) - {BAD_ACTIVATION} if first == "retry" else lost_updates(folder)
    assert "watch_failures" not in summary(folder), summary(folder)
    assert same(faulty, Trial(leave_out=lost).run(setup)), acted(folder)


def under_hf_trainer(trial, scratch):
    import transformers
    from accelerate.state import AcceleratorState, GradientState

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_on(model, trial.step, rank())

        def create_optimizer(self, *_):
            return trial.adamw(model.parameters())

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            next(steps, None)

    folder, trial.folder = trial.folder, None
    model, steps = trial.watch(Tower()), trial.steps(None, None)
    config = deepspeed_config(2) | {"gradient_accumulation_steps": "auto"}
    settings = transformers.TrainingArguments(
        os.fspath(folder or scratch),
        max_steps=STEPS,
        deepspeed=config,
        per_device_train_batch_size=16,
        max_grad_norm=CLIP,
        ddp_backend="gloo",
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, settings, train_dataset=[{"x": 0}] * 64, callbacks=[Counting()])
    next(steps)
    try:
        (guardtrain.guard_hf_trainer(trainer) if folder else trainer).train()
    finally:
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"


def hf_trainer_with_deepspeed(folder):
    os.environ |= {"RANK": str(rank()), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}  # it only reads them
    recovers_exactly(partial(under_hf_trainer, scratch=folder / "plain"), folder, "skip")


def accumulation_by_deepspeed_is_refused(folder):
    model = Tower()
    engine, optimizer = in_deepspeed(model, torch.optim.AdamW(model.parameters()), 1, micro_batches=2)
    with pytest.raises(InputError, match=r"guardtrain\.attach"):
        guardtrain.GuardedLoop(engine, optimizer, engine, folder, backward=engine.backward)


def experts_of_deepspeed_that_begin_equal(folder):
    from deepspeed.moe.layer import MoE

    def with_experts(trial):
        deepspeed_config(0)
        model = trial.watch(Tower())
        model.layers[0] = MoE(12, nn.Linear(12, 12), num_experts=2, ep_size=2)
        model.layers[0].register_forward_hook(lambda module, args, output: output[0])
        engine, optimizer = in_deepspeed(model, trial.adamw(model.parameters()), 0)
        for step in trial.steps(engine, optimizer):
            engine.backward(loss_on(engine, step, rank()))
            engine.step()

    Trial(folder, steps=55).run(with_experts)
    assert (
        "replicas" not in [event.get("topic") for event in events(folder)] and summary(folder)["steps"] == 55
    )


def under_lightning(trial, scratch):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, step):
            return loss_on(self.tower, step, rank())

        def on_train_batch_end(self, *_):
            next(steps, None)

        def on_before_optimizer_step(self, optimizer):
            trial.drop_gradients_if_left_out(optimizer)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    class OnCpu(lightning.pytorch.strategies.FSDPStrategy):
        """Lightning refuses this strategy unless it is on GPUs."""

        def _setup_model(self, model):
            return in_fsdp1(model, use_orig_params=True)

    folder, trial.folder = trial.folder, None
    module, steps = Module(), trial.steps(None, None)
    module.tower = trial.watch(Tower())
    next(steps)
    callbacks = guardtrain.default_guards() if folder else []
    fit(
        module,
        callbacks,
        list(range(STEPS)),
        root=folder or scratch,
        strategy=OnCpu(),
        devices=2,
        max_steps=STEPS,
    )


def lightning_with_fsdp1(folder):
    recovers_exactly(partial(under_lightning, scratch=folder / "plain"), folder, "retry")


def a_nan_in_the_first_step_of_a_pipeline(folder):
    def at_once(trial):
        trial.strikes = lambda step: step == BAD_ACTIVATION and trial.step == 0 and bool(trial.pending)
        pipeline(trial)

    faulty = Trial(folder, 0).run(at_once)
    assert [(e["step"], e["action"], e["ranks"]) for e in acted(folder)] == [(0, "skip", [0])]
    assert same(faulty, Trial(leave_out=[0]).run(pipeline))


SCENARIOS = {
    **{
        setup.__name__: partial(check, setup)
        for setup in (ddp, reducing_by_hand, fsdp1, fsdp2, sequence_parallel, slices, experts, pipeline)
    },
    "fsdp1, attached, with its original weights": partial(
        check, partial(fsdp1, use_orig_params=True), finds=False
    ),
    "pipeline, attached, with faults in the first stage": partial(check_faults, pipeline, finds=False, on=0),
    "a NaN in the first step of a pipeline": a_nan_in_the_first_step_of_a_pipeline,
    "GuardedLoop, fsdp1": partial(recovers_exactly, partial(guarded_loop, kind="fsdp1"), first="retry"),
    "Lightning, fsdp1": lightning_with_fsdp1,
    "ZeRO 1": partial(check, partial(zero, stage=1)),
    "ZeRO 2, bf16": partial(check, partial(zero, stage=2, dtype=torch.bfloat16), tolerance=1e-2),
    "ZeRO 3, attached": partial(check, partial(zero, stage=3), finds=False),
    "ZeRO 3, bf16": partial(check, partial(zero, stage=3, dtype=torch.bfloat16), tolerance=1e-2),
    "GuardedLoop, ZeRO 2": partial(recovers_exactly, partial(guarded_loop, kind=2), first="skip"),
    "GuardedLoop, ZeRO 3": partial(recovers_exactly, partial(guarded_loop, kind=3), first="skip"),
    # These two have no recovery in them. They are here because importing DeepSpeed takes seconds.
    "GuardedLoop, with DeepSpeed's accumulation": accumulation_by_deepspeed_is_refused,
    "DeepSpeed's experts, which begin equal": experts_of_deepspeed_that_begin_equal,
    "Hugging Face's Trainer, ZeRO 2": hf_trainer_with_deepspeed,
}
