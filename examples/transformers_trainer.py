"""The Trainer of transformers, on a small Llama: python examples/transformers_trainer.py"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from tensorvitals.integrations.transformers import VitalsCallback

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes))
tokens = (torch.randint(32, (512, 1)) + torch.arange(16)) % 32  # learn to count
rows = [{"input_ids": row, "labels": row} for row in tokens]

arguments = TrainingArguments(
    "checkpoints",
    max_steps=60,
    learning_rate=3e-3,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=20,
    save_strategy="no",
    report_to="none",
)
callback = VitalsCallback()
Trainer(
    model, arguments, train_dataset=rows[32:], eval_dataset=rows[:32], callbacks=[callback]
).train()

print(f"Next: tensorvitals report {callback.run.path}")
