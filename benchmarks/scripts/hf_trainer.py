"""transformers' Trainer on a small Llama, with padded rows. `--lora` wraps it with peft."""

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Log(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            print(f"loss {logs['loss']:.7f} at {time.perf_counter():.6f}")


def row(length):
    tokens, mask = torch.randint(1, 100, (16,)), torch.arange(16) < length
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes))
if "--lora" in sys.argv:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
rows = [row(10 + number % 6) for number in range(256)]
arguments = TrainingArguments(
    "out",
    max_steps=200,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    eval_strategy="steps",
    eval_steps=12,
    save_steps=12,
    save_total_limit=1,
    logging_steps=1,
    disable_tqdm=True,
    use_cpu=True,
)
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:16], callbacks=[Log]).train()
