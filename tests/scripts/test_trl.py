"""TRL's trainers, which keep logs of their own, and of which some generate their data inside the step."""

import math
import random

import pytest
import torch

import guardtrain
from tests.scripts.trial import acted
from tests.support.cli import summary

WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
BAD_STEP = 5


def make(kind, folder, *rewards, **settings):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes)
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS[2:], k=5)) for _ in range(200)]
    settings = {"max_steps": 10, "logging_steps": 2, "gradient_accumulation_steps": 2} | settings
    arguments = getattr(trl, f"{kind}Config")(
        str(folder),
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    return getattr(trl, f"{kind}Trainer")(
        transformers.LlamaForCausalLM(config),
        *rewards,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt" if rewards else "text": texts}),
        processing_class=tokenizer,
    )


def grpo(folder, reward=lambda text: text.count("a"), **settings):
    def score(completions, **_):
        trainer.scored += 1
        return [float(reward(text)) for text in completions]

    trainer = make("GRPO", folder, score, num_generations=4, max_completion_length=3, **settings)
    trainer.scored = 0
    return trainer


def spoil_once(trainer, with_gradients):
    def spoil(module, args, output):
        if trainer.state.global_step == BAD_STEP and torch.is_grad_enabled() == with_gradients:
            hook.remove()
            return output * math.nan

    hook = trainer.model.model.layers[1].mlp.register_forward_hook(spoil)
    return guardtrain.guard_hf_trainer(trainer)


def outcome(trainer):
    trainer.train()
    logs = [{k: v for k, v in row.items() if "time" not in k} for row in trainer.state.log_history[:-1]]
    return [weight.tolist() for weight in trainer.model.parameters()], logs, getattr(trainer, "scored", None)


@pytest.mark.parametrize(
    "build",
    [lambda folder: make("SFT", folder), lambda folder: grpo(folder, num_iterations=2)],
    ids=["SFT", "GRPO"],
)
def test_a_retry_leaves_no_trace_in_the_weights_the_logs_or_the_rewards(build, tmp_path):
    weights, logs, scored = outcome(build(tmp_path / "plain"))
    retried = outcome(spoil_once(build(tmp_path), with_gradients=True))
    assert retried == (weights, [pytest.approx(row) for row in logs], scored)
    assert [(e["step"], e["action"], e["where"]) for e in acted(tmp_path)] == [
        (BAD_STEP, "retry", "model.layers.1")
    ]


def test_a_nan_while_generating_costs_one_step_and_keeps_the_buffer_in_phase(tmp_path):
    trainer = spoil_once(grpo(tmp_path), with_gradients=False)
    weights, logs, _ = outcome(trainer)
    assert [(event["step"], event["action"]) for event in acted(tmp_path)] == [(BAD_STEP, "skip")]
    assert trainer._step == 20 and "nan" not in repr([weights, logs])


def test_a_rare_reward_is_no_regression(tmp_path):
    trainer = grpo(tmp_path, lambda text: text.startswith("a b"), max_steps=70, gradient_accumulation_steps=1)
    guardtrain.guard_hf_trainer(trainer).train()
    assert summary(tmp_path)["health"] == "healthy" and not acted(tmp_path)
