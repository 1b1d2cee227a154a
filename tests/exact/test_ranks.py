"""Recovery is exact on two real ranks, with each fault on one of them. All rows share one launch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers.distributed
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import guardtrain
from benchmarks.harness import job_for
from guardtrain import Fault, Recovery, default_guards
from guardtrain.numerics import shards
from guardtrain.trainer import run as trainer
from tests.exact import layouts
from tests.exact.drill import drill
from tests.exact.proof import in_lightning, in_loop
from tests.support.loops import LOOPS, LeavingOut, Net, Run, tell_accelerate_of_the_ranks
from tests.support.overrides import BLOCK, MODULE
from tests.support.ranks import run_on_ranks
from tests.support.toy import ShardedToy, Toy, batches, read_lines


def fused_and_validated(parallel, root):
    """Each step has one micro-batch, and a validation comes just before the first rollback."""

    def options():
        return {
            "strategy": ModelParallelStrategy(2, 1) if parallel == "fsdp" else DDPStrategy(),
            "devices": 2,
            "data": batches(seed=dist.get_rank()),
            "gradient_clip_val": 1.0,
            "val": batches(2, seed=5),
            "val_check_interval": 9,
        }

    in_lightning(partial(ShardedToy if parallel == "fsdp" else Toy, "fused", scheduler=True), options, root)


def transformers_with_fsdp(root):
    """transformers shards only its own models, and accelerate shards only on GPUs."""
    tell_accelerate_of_the_ranks()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(root / "model")
    dist.barrier()
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (200, 8))]

    def train(name, guards=None, left_out=()):
        sharding = transformers.distributed.DistributedConfig(fsdp_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(root / "model", distributed_config=sharding)
        settings = {
            "max_steps": 10,
            "gradient_accumulation_steps": 2,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                str(root / name), use_cpu=True, per_device_train_batch_size=2, **settings
            ),
            train_dataset=samples,
            optimizers=(LeavingOut(model, left_out), None)
            if left_out
            else (torch.optim.AdamW(model.parameters(), 3e-3), None),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        (guardtrain.guard_hf_trainer(trainer, guards) if guards else trainer).train()
        assert all(shards.shard_count(weight) == 2 for weight in model.parameters())
        return torch.cat([shards.full(weight).flatten() for weight in model.parameters()])

    planted = [
        Fault(target="activation", where="model.layers.1", step=1, rank=1),
        Fault(
            target="activation_gradient", where="model.layers.0.mlp", step=2, until=2, lasting=True, rank=1
        ),
        Fault(target="weight", where="model.layers.0", step=6, rank=1),
    ]
    faulty = train("faulty", [*planted, *default_guards(Recovery(snapshot_every_n_steps=4))])
    found = [
        (event["step"], event["action"], event["ranks"]) for event in read_lines(root / "faulty/events.jsonl")
    ]
    assert found == [(1, "retry", [1]), (2, "skip", [1]), (6, "rollback", [1])]
    assert torch.equal(faulty, train("oracle", left_out={2, 4, 5, 6}))


def zero_keeps_its_state_in_another_optimizer(root):
    def train(name, spoil, left_out=()):
        model = DistributedDataParallel(Net().eval())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=3e-3)
        guards = default_guards(Recovery(snapshot_every_n_steps=4, max_rollbacks=int(name != "halted")))
        with guardtrain.GuardedLoop(
            model, optimizer, lambda b: model(b["x"]).square().mean(), root / name, guards=guards
        ) as loop:
            for step in range(10):
                for state in optimizer.optim.state.values() if step in spoil and shards.rank() == 1 else ():
                    state["exp_avg"].fill_(torch.nan)
                if loop.forward_backward(Run().batch(step)) and step not in left_out:
                    optimizer.step()
        return list(model.parameters())

    assert all(map(torch.equal, train("faulty", spoil=[6]), train("oracle", [], left_out=[4, 5, 6])))
    with pytest.raises(guardtrain.GuardHalt) as halt:
        train("halted", spoil=[6])
    assert len(torch.load(halt.value.event["checkpoint"])["optimizer"]["state"]) == len(
        list(Net().parameters())
    )


def in_trainer(words, root, **places):
    def train(*overrides):
        summary = trainer.train(job_for(*overrides))
        dist.barrier()
        return summary

    drill(train, f"trainer.devices=2 data.batch_size=4 model.dropout=0.1 {words}", root, **places)


ACCUMULATING = "trainer.accumulate_grad_batches=2"
SCENARIOS = {
    "trainer, TE with muon": partial(
        in_trainer,
        f"model.backend=te model.qkv_bias=true optimizer=muon schedule=wsd {ACCUMULATING} guards.probe.every_n_steps=8",
    ),
    "trainer, replicas": partial(in_trainer, f"trainer.replicas=2 {ACCUMULATING}"),
    "trainer, experts under fsdp": partial(in_trainer, f"{BLOCK}Experts model.n_layers=1 {ACCUMULATING}"),
    "trainer, experts under ddp": partial(
        in_trainer, f"{BLOCK}Experts model.n_layers=1 trainer.strategy=ddp"
    ),
    "trainer, a whole model": partial(
        in_trainer, f"{MODULE}Shared model.dropout=0", early="model.embed", late="model.layers.0.1"
    ),
    **{f"lightning, {each}, fused": partial(fused_and_validated, each) for each in ("ddp", "fsdp")},
    **{
        f"{loop}, {parallel}": partial(in_loop, loop, parallel=parallel, accumulate=2)
        for loop in LOOPS
        for parallel in ("ddp", "fsdp")
        if (loop, parallel) != ("transformers", "fsdp")
    },
    "transformers, fsdp": transformers_with_fsdp,
    "plain, torch's ZeRO": zero_keeps_its_state_in_another_optimizer,
    **{f"script, {name}": scenario for name, scenario in layouts.SCENARIOS.items()},
}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks("tests.exact.test_ranks:SCENARIOS")


@pytest.mark.timeout(700)  # the first waits for all
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(results, name):
    assert results[name] == "ok", results[name]
