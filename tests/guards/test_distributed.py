"""The same promises on two real processes, with each fault on one rank only."""

import time
from datetime import timedelta
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import guardtrain
from guardtrain import Fault, Recovery, default_guards
from guardtrain.core import ranks
from guardtrain.loops.callbacks import Guard
from guardtrain.numerics.shards import full
from guardtrain.trainer.models.te_loading import load_te
from tests.core import test_bare_loop as bare
from tests.support import blocks
from tests.support.ranks import run_on_ranks
from tests.support.toy import Block, LeaveOut, ShardedToy, Toy, assert_same, batches, fit, read_lines


def train(kind, root, callbacks=(), module=None, **options):
    strategy = (
        ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        if kind == "fsdp"
        else DDPStrategy()
    )
    module = module or (ShardedToy if kind == "fsdp" else Toy)(optimizer="fused", scheduler=True)
    options = {"data": batches(seed=dist.get_rank()), "gradient_clip_val": 1.0, "max_steps": 8} | options
    return fit(module, callbacks, root=root, strategy=strategy, devices=2, **options)


def ranks_that_share_their_batches(kind, root):
    (event,) = train(kind, root / "same", default_guards(), data=batches(), max_steps=5).events
    assert (event["step"], event["topic"]) == (2, "same data")

    class Gathered(ShardedToy if kind == "fsdp" else Toy):
        """As a contrastive loss is, whose value is the same on all ranks."""

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss - loss.detach() + self.all_gather(loss.detach()).mean()

    assert train(kind, root / "gathered", default_guards(), Gathered(), max_steps=5).events == []


def replicas_that_began_apart_or_drifted(root):
    for step, words in ((0, "began apart"), (3, "no longer agree")):

        def nudge(trainer, module, *_, step=step):
            module.last.bias.data += dist.get_rank() * (trainer.global_step == step)

        callbacks = [
            L.pytorch.callbacks.LambdaCallback(on_train_batch_start=nudge),
            guardtrain.DriftGuard(every_n_steps=4),
        ]
        (event,) = train("ddp", root / str(step), callbacks, max_steps=5).events
        assert event["where"] == "last.bias" and words in event["message"]
        assert '"suspect"' in (root / str(step) / "summary.json").read_text()


def weight_gradient_fault_names_its_rank(kind, root):
    class BadOnce(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.nan if dist.get_rank() == 1 and next(calls) == 2 else grad

    calls = iter(range(100))
    module = (ShardedToy if kind == "fsdp" else Toy)()
    down = module.blocks[1].down
    down.forward = lambda x: torch.nn.functional.linear(x, BadOnce.apply(down.weight), down.bias)
    (event,) = train(kind, root, default_guards(), module).events
    assert (event["action"], event["phase"], event["where"], event["ranks"]) == (
        "retry",
        "backward",
        "blocks.1.down.weight",
        [1],
    )


def gradient_norms(kind, root):
    class Expected(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            grads = {n: full(p.grad) for n, p in module.named_parameters()}
            self.total = torch.cat([g.flatten() for g in grads.values()]).norm().item()
            self.block = (
                torch.cat([g.flatten() for n, g in grads.items() if n.startswith("blocks.1.")]).norm().item()
            )

    expected = Expected()
    train(kind, root, [expected, guardtrain.GradNormMonitor()], max_steps=2)
    last = read_lines(root / "metrics.jsonl")[-1]
    assert last["grad_norm/total"] == pytest.approx(expected.total, rel=1e-5)
    assert last["grad_norm/blocks.1"] == pytest.approx(expected.block, rel=1e-5)


class Counter(TorchDispatchMode, L.Callback):
    """Counts the collectives and the reads by the host in step 5."""

    def __init__(self):
        super().__init__()
        self.collectives = self.reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.collectives += "c10d" in func.namespace and "wait" not in func.__name__
        return func(*args, **kwargs or {})

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5:
            self.reader = Reads(self)
            self.reader.__enter__()
            self.__enter__()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 6:
            self.__exit__(None, None, None)
            self.reader.__exit__(None, None, None)


class Reads(torch.overrides.TorchFunctionMode):
    NAMES = (
        "item",
        "tolist",
        "numpy",
        "cpu",
        "__bool__",
        "__float__",
        "__int__",
        "__index__",
        "equal",
        "nonzero",
    )

    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counter.reads += getattr(func, "__name__", "") in self.NAMES
        return func(*args, **kwargs or {})


def two_looks_per_step(kind, root):
    plain, guarded = Counter(), Counter()
    train(kind, root / "plain", [plain])
    train(kind, root / "guarded", [*default_guards(), guarded])
    assert (guarded.collectives - plain.collectives, guarded.reads - plain.reads) == (2, 2)


def halts_together_with_a_checkpoint(kind, root):
    lasting = Fault(target="activation", where="blocks.0", step=0, lasting=True, rank=1)
    outcome = train(kind, root, [lasting, *default_guards(Recovery(max_rollbacks=1))], max_steps=12)
    assert outcome.halt is not None and outcome.halt.event["ranks"] == [1]
    assert not outcome.trainer.optimizers[0].state
    resumed = train(
        kind, root / "resumed", default_guards(), ckpt_path=outcome.halt.event["checkpoint"], max_steps=10
    )
    assert resumed.halt is None and resumed.trainer.global_step == 10


def falls_back_to_a_checkpoint(kind, root):
    saver = L.pytorch.callbacks.ModelCheckpoint(root / "saved", every_n_train_steps=4)
    planted = Fault(target="weight", where="last.weight", step=6, rank=0)
    callbacks = [planted, saver, *default_guards(Recovery(snapshot_budget_gb=0))]
    faulty = train(kind, root / "faulty", callbacks, enable_checkpointing=True)
    assert faulty.left_out == {4, 5, 6}
    # A checkpoint holds one rank's buffers, so only the weights can be exact.
    assert_same(faulty, train(kind, root / "oracle", [LeaveOut({4, 5, 6})]), but="running_")


def validation_nan_on_one_rank(kind, root):
    val = batches(3, seed=5)
    val[1][0][2] = torch.nan if dist.get_rank() == 1 else 0.0
    (event,) = train(
        kind, root, default_guards(), val=val, val_check_interval=8, num_sanity_val_steps=0
    ).events
    assert (event["phase"], event["ranks"], event["batch"], event["samples"]) == ("validation", [1], 1, [2])


def replicas_that_drift(root):
    nudge = Fault(target="weight", where="last.weight", step=3, rank=1, kind="scale", factor=1.001)
    (event,) = train("ddp", root, [nudge, guardtrain.DriftGuard(every_n_steps=5)]).events
    assert (event["step"], event["kind"], event["where"], event["ranks"]) == (5, "drift", "last.weight", [1])


def probe_agrees_across_ranks(kind, root):
    planted = Fault(
        target="activation", where="blocks.1.up", kind="scale", factor=1.05, step=4, lasting=True, rank=1
    )
    probe = guardtrain.DivergenceProbe(
        modules="blocks.*", reference=lambda live: Block(), every_n_steps=1, halt=True
    )
    outcome = train(kind, root, [planted, probe])
    assert [outcome.halt.event[key] for key in ("step", "where", "ranks")] == [4, "blocks.1", [1]]


def sharded_te_layers_need_no_mapping(root):
    load_te("cpu")
    import transformer_engine.pytorch as te

    class Sharded(blocks.Model):
        def configure_model(self):
            for part in (self.embed, *self.blocks, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def run(name, *callbacks):
        torch.manual_seed(0)
        module = Sharded(*(blocks.te_layer(te, blocks.LLAMA | {"rotary_base": base}) for base in (1e4, 2e4)))
        tokens = list(torch.randint(blocks.VOCABULARY, (2, 2, 2, 8))[dist.get_rank()])
        return train("fsdp", root / name, callbacks, module, data=tokens, max_steps=2, gradient_clip_val=None)

    probed = run("probed", guardtrain.DivergenceProbe("blocks.*", lambda live: blocks.Block(blocks.LLAMA)))
    assert [(e["blocks"], e["ranks"], e["settings"]) for e in probed.events] == [
        (["blocks.1"], [0, 1], ["rotary_base"])
    ]
    assert_same(probed, run("alone"))


def a_hard_batch_and_damage(kind, root):
    data = batches(seed=dist.get_rank())
    data[25][1] *= 1 + 19 * dist.get_rank()
    run = partial(train, kind, data=data, max_steps=36)
    planted = Fault(target="weight", where="last.weight", kind="scale", factor=30, step=30)
    outcome = run(root / "guarded", [planted, *default_guards()])
    assert [(e["step"], e["kind"], e["action"], e["cause"]) for e in outcome.events] == [
        (25, "spike", "log", "unknown"),
        (30, "spike", "log", "unknown"),
        (33, "regression", "rollback", "state"),
    ]
    assert_same(outcome, run(root / "oracle", [LeaveOut(outcome.left_out)]))


def one_rank_out_of_memory_in_an_experiment(kind, root):
    def no_room_for_fp32(module, args):
        if dist.get_rank() == 1 and args[0].dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            raise torch.OutOfMemoryError("planted")

    module = (ShardedToy if kind == "fsdp" else Toy)()
    module.blocks[1].up.register_forward_pre_hook(no_room_for_fp32)
    planted = Fault(target="activation", where="blocks.1.down", step=3, until=3, lasting=True, rank=1)
    outcome = train(
        kind, root, [planted, *default_guards()], module, precision="bf16-mixed", gradient_clip_val=None
    )
    assert outcome.actions == [(3, "skip")]
    assert "fp32" not in outcome.events[0]["experiments"]


def a_frozen_model_on_one_rank_and_a_new_block_on_all(root):
    class Grow(L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 2 and trainer.is_global_zero:
                module.for_samples = torch.nn.Linear(2, 2).requires_grad_(False)
            if trainer.global_step == 4:
                module.extra = torch.nn.Parameter(torch.ones(3))
                trainer.optimizers[0].add_param_group({"params": [module.extra]})
            if trainer.global_step == 6 and not trainer.is_global_zero:
                module.extra.data[0] = torch.nan

    (event,) = train("ddp", root, [Grow(), *default_guards()], Toy()).events
    assert [event[key] for key in ("step", "where", "ranks", "restored_step")] == [6, "extra", [1], 4]


def ranks_that_hold_different_weights(root):
    """As the stages of a pipeline do."""
    names = [("a", "b"), ("c", "d", "e")][dist.get_rank()]
    spoil = bare.spoil_last_layer if dist.get_rank() == 1 else lambda loop: None
    guarded = bare.train(bare.layers(*names), root, spoil)
    dist.barrier()
    found = [(e["step"], e["action"], e["where"], e["ranks"]) for e in read_lines(root / "events.jsonl")]
    assert found == [(2, "skip", "e.weight", [1]), (6, "rollback", "e.weight", [1])]
    assert all(map(torch.equal, guarded, bare.train(bare.layers(*names), left_out={2, 4, 5, 6})))
    assert read_lines(root / "metrics.jsonl")[0]["grad_norm/e"] > 0


def one_rank_fails_in(where, root):
    """The other rank is inside a collective by then. The process group does not survive, so it is made anew."""

    def fail_on_rank_1(*_):
        if dist.get_rank() == 1:
            raise RuntimeError("planted")

    class Summing(guardtrain.GradNormMonitor):
        def after_passes(self, measurement, has_failed):
            fail_on_rank_1()
            dist.all_reduce(torch.ones(1))

    def loss_fn(x):
        calls.append(loss := model(x).square().mean())
        if len(calls) == 2:
            loss.register_hook(fail_on_rank_1)
        return loss * torch.nan if len(calls) == 1 and where == "a rerun" else loss

    rank, calls, model = dist.get_rank(), [], DistributedDataParallel(bare.layers("a"))
    guards = default_guards(*[Summing()] * (where == "a hook"))
    loop = guardtrain.GuardedLoop(model, torch.optim.SGD(model.parameters()), loss_fn, root, guards=guards)
    start = time.monotonic()
    with (
        mock.patch.object(ranks, "_PATIENCE", timedelta(seconds=1)),
        pytest.raises(RuntimeError) as raised,
        loop,
    ):
        loop.forward_backward(torch.ones(2, 4))
    assert time.monotonic() - start < 30, "it has waited for the collective's own timeout"
    assert rank == 0 or "failed on rank 1 (RuntimeError" in str(raised.value), raised.value
    dist.destroy_process_group()
    store = dist.FileStore(str(root.with_name(f"{root.name}.store")), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=40))


def replicas_write_a_snapshot_once_and_each_gets_its_own_back(root):
    class Reader(Guard):
        def after_passes(self, measurement, has_failed):
            snapshots, weights = self.run.snapshots, list(self.run.state.model.parameters.values())
            if measurement.step == 4:
                self.then = [weight.detach().clone() for weight in weights]
            if measurement.step == 7:
                assert 4 in snapshots.steps(far=True)
                stored = snapshots._disk.load(4)
                self.is_same = all(map(torch.equal, self.then, (host for _, host in stored.weights())))
                files = [torch.load(path)["tensors"] for path in snapshots._disk.folder.glob("4.*.pt")]
                written = sum(t.nbytes for tensors in files for t in tensors if not isinstance(t, int))
                self.copies = written / sum(t.nbytes for t in stored.tensors)

    module, reader = Toy(optimizer="fused"), Reader()
    module.own = torch.nn.Parameter(torch.zeros(8), requires_grad=False)
    module.on_train_start = lambda: module.own.data.fill_(dist.get_rank())
    guards = default_guards(guardtrain.Remedies(reach=4), Recovery(snapshot_every_n_steps=1))
    train("ddp", root, [*guards, reader], module, max_steps=8)
    assert reader.is_same and 1 < reader.copies < 1.1, reader.copies


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        replicas_that_drift,
        replicas_that_began_apart_or_drifted,
        replicas_write_a_snapshot_once_and_each_gets_its_own_back,
        sharded_te_layers_need_no_mapping,
        a_frozen_model_on_one_rank_and_a_new_block_on_all,
        ranks_that_hold_different_weights,
    )
}
for kind in ("ddp", "fsdp"):
    for scenario in (
        weight_gradient_fault_names_its_rank,
        gradient_norms,
        two_looks_per_step,
        halts_together_with_a_checkpoint,
        falls_back_to_a_checkpoint,
        probe_agrees_across_ranks,
        one_rank_out_of_memory_in_an_experiment,
    ):
        SCENARIOS[f"{scenario.__name__}-{kind}"] = partial(scenario, kind)
for scenario, kind in (
    (ranks_that_share_their_batches, "ddp"),
    (validation_nan_on_one_rank, "fsdp"),
    (a_hard_batch_and_damage, "fsdp"),
):
    SCENARIOS[f"{scenario.__name__}-{kind}"] = partial(scenario, kind)
SCENARIOS |= {
    f"one_rank_fails_in-{where}": partial(one_rank_fails_in, where) for where in ("a hook", "a rerun")
}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks("tests.guards.test_distributed:SCENARIOS")


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(results, name):
    assert results[name] == "ok", results[name]
