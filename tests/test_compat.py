"""Private names of other libraries stay in `compat`, and each of them is still where we expect it."""

import ast
import importlib.util
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn

import guardtrain
from guardtrain.compat import pytorch, versions
from guardtrain.compat.patching import replaced
from tests.support.loops import Run
from tests.support.toy import Toy, fit

SOURCE = Path(guardtrain.__file__).parent
PUBLIC_IN_PYTHON = {"_fields", "_getframe", "_exit"}


def private_names(path, in_strings=False):
    """Those that a file imports or reads as attributes, and with `in_strings` also those that it has in strings."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and not (
            isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
        ):
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom | ast.Import):
            names.update(
                ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
            )
        elif in_strings and isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)} - PUBLIC_IN_PYTHON


def test_no_private_name_is_used_outside_compat():
    files = [path for path in SOURCE.rglob("*.py") if not {"compat", "te_reference"} & set(path.parts)]
    assert {str(path): names for path in files if (names := private_names(path))} == {}


def accumulator():
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

    results = _ResultCollection(training=True)
    results.log("training_step", "loss", torch.ones(()), batch_size=1)
    return results["training_step.loss"]


def accelerated_optimizer():
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare(torch.optim.SGD(nn.Linear(1, 1).parameters()))


def trained_hf_trainer():
    return Run(steps=1).under("transformers").trainer


def trainer():
    return L.Trainer(accelerator="cpu", logger=False)


def fabric_parts():
    model = nn.Linear(1, 1)
    return L.Fabric(accelerator="cpu").setup(model, torch.optim.SGD(model.parameters()))


# What has the names, as an import path or a function that makes one, and the names.
HOMES = {
    "torch": "_C _dynamo _inductor _foreach_norm _foreach_copy_ _foreach_mul_",
    "torch:_C": "_autograd _functorch _current_autograd_node _current_graph_task_id _will_engine_execute_node "
    "_len_torch_dispatch_stack _are_functorch_transforms_active _is_fwd_grad_enabled _FunctionBase",
    "torch:_C._autograd": "_get_current_graph_task_keep_graph",
    "torch.nn.modules.module": "_global_forward_hooks",
    "torch.autograd.function": "_SingleLevelFunction",
    "torch.utils.data.dataloader": "_BaseDataLoaderIter",
    lambda: iter(torch.utils.data.DataLoader([0])): "_num_workers",
    lambda: torch.ops.aten.add.Tensor: "_schema",
    "torch:Tensor": "_is_zerotensor _base _version",
    "torch._dynamo.eval_frame": "_maybe_set_eval_frame",
    "torch.overrides": "_get_current_function_mode",
    "torch.nn.utils.clip_grad": "_group_tensors_by_device_and_dtype",
    "torch.distributed.fsdp": "_flat_param",
    "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
    "torch.distributed.pipelining.stage": "_PipelineStageBase",
    "torch.distributed.pipelining:PipelineStage": "_compute_outputs",
    "torch:ops.aten": "_to_copy",
    "torch:ops.mkldnn": "_is_mkldnn_bf16_supported",
    "torch.autograd": "_get_sequence_nr _unsafe_preserve_version_counter",
    "torch.cpu": "_is_avx512_bf16_supported",
    "torch.distributed:ProcessGroup": "_get_sequence_number_for_group",
    "torch.distributed.distributed_c10d": "_world _get_default_store",
    "torch.distributed.tensor": "_utils",
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch.nn.modules.batchnorm": "_NormBase",
    "torch.nn.modules.conv": "_ConvNd",
    "torch.nn.modules.loss": "_Loss",
    "torch.nn.parallel:DistributedDataParallel": "_post_forward",
    "torch.utils": "_pytree _python_dispatch",
    "torch.utils._python_dispatch": "_disable_current_modes",
    "lightning.fabric.wrappers": "_FabricModule _FabricOptimizer",
    "lightning.pytorch.trainer.connectors.logger_connector.result": "_ResultCollection",
    "transformers:Trainer": "_inner_training_loop _defer_fsdp_gradient_reduction "
    "_save_checkpoint _load_from_checkpoint _get_output_dir _clip_grad_norm _get_grad_norm _prepare_inputs",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
    "wandb:Run": "_log _finish",
    "wandb_workspaces.workspaces:Workspace": "_to_model",
    nn.Identity: "_parameters _buffers _modules _forward_hooks _forward_pre_hooks _non_persistent_buffers_set "
    "_compiled_call_impl",
    lambda: torch.compile(nn.Identity()): "_orig_mod _initialize",
    lambda: torch.compile(lambda: None): "_torchdynamo_orig_callable",
    lambda: torch.compiler.disable(lambda: None): "_torchdynamo_disable",
    lambda: pkgutil.resolve_name(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:checkpoint_wrapper"
    )(nn.Identity()): "_checkpoint_wrapped_module",
    lambda: torch.ones(1, requires_grad=True).exp().grad_fn: "_sequence_nr",
    lambda: torch.amp.GradScaler("cpu"): "_scale _per_optimizer_states",
    lambda: torch.optim.Adam(nn.Linear(1, 1).parameters(), fused=True): "_step_supports_amp_scaling "
    "_optimizer_step_post_hooks",
    trainer: "_results _loggers _logger_connector _accelerator_connector",
    lambda: trainer()._logger_connector: "_current_fx _callback_metrics _progress_bar_metrics",
    lambda: trainer().fit_loop.epoch_loop: "_results _batches_that_stepped",
    L.pytorch.plugins.Precision: "_after_closure",
    L.LightningModule: "_current_fx_name",
    L.pytorch.loggers.WandbLogger: "_wandb_init",
    accumulator: "_defaults _forward_cache",
    torchmetrics.SumMetric: "_defaults _update_count _computed _forward_cache",
    lambda: fabric_parts()[0]: "_forward_module _strategy",
    lambda: fabric_parts()[1]: "_strategy",
    trained_hf_trainer: "_tr_loss",
    accelerated_optimizer: "_is_overflow",
}
# Names on objects that take ranks or a run to make, by a module whose source sets them. Other tests use the objects.
SOURCES = {
    "torch.distributed.fsdp.fully_sharded_data_parallel": "_fsdp_wrapped_module",
    "torch.distributed.fsdp._fully_shard._fsdp_state": "_fsdp_param_groups _mp_policy",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": "_init_mp_dtypes _unsharded_param",
    "transformers.configuration_utils": "_attn_implementation_internal",
    "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention": "_attention_backends",
    "transformer_engine.pytorch.quantization": "_enabled",
    "deepspeed.utils.groups": "_get_expert_parallel_rank",
    "torch.distributed.algorithms.join": "_join_config",
    "torch.nn.parallel.distributed": "_module_parameters",
    "torch.optim.lr_scheduler": "_opt_called",
    "deepspeed.utils.mixed_precision_linkage": "_hp_mapping _dp_group _index_in_param_group",
    "deepspeed.runtime.bf16_optimizer": "_hp_grad",
    "deepspeed.runtime.zero.stage3": "_fill_missing_grad_partitions _get_fp32_grad_state_partition "
    "_offload_boundary_param_ids _partition_all_parameters",
    "trl.trainer.grpo_trainer": "_buffered_inputs _metrics",
    "trl.trainer.sft_trainer": "_total_train_tokens",
}


@pytest.mark.parametrize(("module", "names"), SOURCES.items(), ids=SOURCES)
def test_each_private_name_is_still_set(module, names, te):
    package, *parts = module.split(".")
    source = Path(importlib.util.find_spec(package).origin).parent.joinpath(*parts).with_suffix(".py")
    assert set(names.split()) <= set(re.findall(r"\w+", source.read_text()))


@pytest.mark.parametrize(("home", "names"), HOMES.items(), ids=[names.split()[0] for names in HOMES.values()])
def test_each_private_name_is_still_there(home, names):
    owner = pkgutil.resolve_name(home) if isinstance(home, str) else home()
    missing = [name for name in names.split() if not hasattr(owner, name)]
    assert not missing, (
        f"{owner!r:.80} no longer has {missing}. Mend the function in guardtrain/compat that uses it."
    )


def test_the_table_has_every_private_name_in_compat():
    used = set().union(*(private_names(path, in_strings=True) for path in SOURCE.glob("compat/*.py")))
    assert used == set(" ".join([*HOMES.values(), *SOURCES.values()]).split())


@pytest.mark.parametrize(("name", "owner"), [("_current_fx_name", Toy), ("_logger_connector", L.Trainer)])
def test_a_name_that_has_moved_is_an_error_with_a_fix(name, owner):
    """Even one that is only assigned to."""
    moved = owner()
    delattr(moved, name)
    with pytest.raises(AttributeError) as raised, replaced(moved, name, None):
        pass
    assert name in versions.moved_name(raised.value) and '"torch==' in versions.moved_name(raised.value)


def test_the_fix_reaches_a_user_whose_run_it_ends_and_their_own_errors_get_none(monkeypatch):
    older = {name: value for name, value in vars(torch).items() if name != "_foreach_copy_"}
    monkeypatch.setattr(pytorch, "torch", SimpleNamespace(**older))
    with pytest.raises(AttributeError) as raised:
        fit(Toy(), guardtrain.default_guards())
    assert "relies on a name that the installed library does not have" in raised.value.__notes__[0]
    with pytest.raises(AttributeError) as raised:
        _ = Toy().mine
    assert versions.moved_name(raised.value) is None


def test_an_untested_version_is_said_once(monkeypatch):
    pins = (SOURCE.parents[1] / "constraints.txt").read_text()
    assert all(f"\n{name}=={version}." in pins for name, version in versions.TESTED.items())
    monkeypatch.setitem(versions.TESTED, "torch", "2.1")
    monkeypatch.setattr(versions, "_unchecked", {"torch"})
    with pytest.warns(UserWarning, match="torch .* has not been tested") as said:
        for _ in range(2):
            fit(Toy(), guardtrain.default_guards(), max_steps=1)
    assert sum("has not been tested" in str(each.message) for each in said) == 1
