"""An ordinary script for transformers' Trainer: a tiny Llama that learns to count."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
args = parser.parse_args()

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=128, num_hidden_layers=2, **sizes))
sequences = torch.randint(112, (2048, 1)) + torch.arange(16)
settings = TrainingArguments(
    "runs/llama",
    per_device_train_batch_size=args.batch_size,
    learning_rate=1e-3,
    max_steps=500,
    logging_steps=100,
    disable_tqdm=True,
)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
Trainer(model, settings, train_dataset=rows).train()
