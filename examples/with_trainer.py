"""LHOpt in the Trainer of Transformers: a tiny GPT-2 learns to count."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lhopt_env.integrations.transformers import use_lhopt

torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
rows = (torch.randint(32, (256, 1)) + torch.arange(8)) % 32
arguments = TrainingArguments("runs/trainer", report_to="tensorboard")
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows])
optimizer = use_lhopt(trainer)
trainer.train()
print(optimizer.history[-1]["loss"])
