"""Recovery is exact, and a healthy run is untouched: bit for bit, in each loop, in one process."""

from functools import partial

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from tests.exact import frozen, scripts
from tests.exact.proof import in_lightning, in_loop
from tests.scripts.trial import check
from tests.support.loops import LOOPS
from tests.support.toy import Toy, batches


def toy(module=(), trainer=(), **traits):
    return partial(in_lightning, partial(Toy, **dict(module)), partial(dict, trainer), **traits)


def scaled_and_fused(root):
    def options():
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))}

    in_lightning(partial(Toy, "fused"), options, root, is_scaled=True)


def logged_and_validated(root):
    """A validation comes just before the first rollback."""

    def options():
        logger = CSVLogger(root / "logs")
        return {"logger": logger, "log_every_n_steps": 1, "val": batches(2, seed=1), "val_check_interval": 9}

    in_lightning(Toy, options, root)


def compiled_whole():
    module = Toy()
    module.log = lambda *args, **kwargs: None  # torch cannot compile Lightning's
    return torch.compile(module, backend="aot_eager")


def compiled_by_block():
    module = Toy()
    blocks = (torch.compile(block, backend="aot_eager", fullgraph=True) for block in module.blocks)
    module.blocks = torch.nn.ModuleList(blocks)
    return module


IN_EVERY_LOOP = {
    "accumulation": {"accumulate": 3},
    "bf16": {"precision": "bf16-mixed"},
    "a scaler": {"precision": "16-mixed", "accumulate": 2},
}
IN_LIGHTNING = {
    "fused, clipped by norm, reentrant checkpointing": toy(
        {"optimizer": "fused", "checkpointing": True}, {"gradient_clip_val": 0.5}
    ),
    "SGD, clipped by value, checkpointing": toy(
        {"optimizer": "sgd", "checkpointing": False},
        {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
        state="momentum_buffer",
    ),
    "dicts, and frozen, unused and tied weights": toy(
        {"as_dict": True, "odd_parameters": True}, {"data": batches(nested=True)}
    ),
    "epochs that end in mid-accumulation": toy(trainer={"data": batches(5), "accumulate_grad_batches": 2}),
    "fused, with a scaler": scaled_and_fused,
    "a logger and validation": logged_and_validated,
    "compiled whole": partial(in_lightning, compiled_whole, dict, is_compiled=True),
    "compiled by block": partial(in_lightning, compiled_by_block, dict, is_compiled=True),
}
PLAIN_SCRIPTS = (scripts.clipping_by_hand, scripts.with_closure, scripts.scaled)
ALSO_ATTACHED = (
    scripts.accumulating,
    scripts.two_optimizers,
    scripts.with_master_weights,
    scripts.accelerated,
    scripts.under_fabric,
)
"""Under `guardtrain run` the guards find the model and the optimizers. `attach` is handed them, in these forms."""

ROWS = {
    **{
        f"{loop}, {name}": partial(in_loop, loop, **settings)
        for loop in LOOPS
        for name, settings in IN_EVERY_LOOP.items()
    },
    **{f"{loop}, compiled": partial(in_loop, loop, compile=True) for loop in LOOPS if loop != "lightning"},
    **{f"lightning, {name}": row for name, row in IN_LIGHTNING.items()},
    **{f"{loop}, quantized": partial(frozen.holding, ["qint8"], loop) for loop in LOOPS if loop != "plain"},
    "plain, every tensor that cannot be read": partial(frozen.holding, frozen.KINDS, "plain"),
    "plain, offloaded": frozen.offloaded,
    **{f"run, {setup.__name__}": partial(check, setup) for setup in (*PLAIN_SCRIPTS, *ALSO_ATTACHED)},
    **{f"attach, {setup.__name__}": partial(check, setup, finds=False) for setup in ALSO_ATTACHED},
}


def with_filter(name):
    """A skip must not make a script's scheduler warn. The four loops' set-ups are not held to that."""
    action = "error" if name.startswith(("run", "attach")) else "ignore"
    return pytest.param(name, marks=pytest.mark.filterwarnings(f"{action}:.*lr_scheduler"))


@pytest.mark.parametrize("name", [with_filter(name) for name in ROWS])
def test_recovery_is_exact(name, tmp_path):
    torch.compiler.reset()
    ROWS[name](tmp_path)
