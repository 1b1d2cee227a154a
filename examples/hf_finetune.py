"""Fine-tunes a Hugging Face language model on a text file. One line, marked, adds the guards.

    pip install transformers accelerate
    python examples/hf_finetune.py input.txt
    guardtrain report runs/finetune

Run it again with the same --output-dir and more --steps to go on from its last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

import guardtrain

LENGTH = 128


def make_trainer(name: str, text: str, steps: int, output_dir: Path) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, verbose=False).input_ids
    pieces = (tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH))
    samples = [{"input_ids": piece, "labels": piece} for piece in pieces]
    arguments = TrainingArguments(
        str(output_dir),
        max_steps=steps,
        learning_rate=1e-4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=10,
        logging_steps=5,
        save_total_limit=1,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Trainer(
        model,
        arguments,
        data_collator=default_data_collator,
        train_dataset=samples[4:],
        eval_dataset=samples[:4],
        processing_class=tokenizer,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file, with guards.")
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/finetune"))
    options = parser.parse_args()
    trainer = make_trainer(
        options.model, options.text.read_text(encoding="utf-8"), options.steps, options.output_dir
    )
    guardtrain.guard_hf_trainer(trainer)  # the guards
    trainer.train(resume_from_checkpoint=any(options.output_dir.glob("checkpoint-*")) or None)
