"""Overrides that choose a user's own code, or one of torch's schedulers."""

BLOCK, MODULE = "model.block._target_=tests.support.own.", "model.module._target_=tests.support.own."
TORCH = "schedule=torch schedule._target_=torch.optim.lr_scheduler."
ONE_CYCLE = f"{TORCH}OneCycleLR ++schedule.max_lr=0.01 ++schedule.total_steps=16"
PLATEAU = f"{TORCH}ReduceLROnPlateau ++schedule.patience=0 ++schedule.factor=0.7 ++schedule.threshold=0.1"


def from_transformers(kind, options=""):
    shape = (
        f"model_type:{kind},vocab_size:256,hidden_size:32,num_hidden_layers:2,num_attention_heads:2{options}"
    )
    return (
        "model.module._target_=transformers.AutoModelForCausalLM.from_config "
        f"++model.module.config={{_target_:transformers.AutoConfig.for_model,{shape}}}"
    )
