"""LoRA adapters on a small Llama: python examples/peft_lora.py"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import tensorvitals as vitals

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
base = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes))
model = get_peft_model(base, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=3e-3)

with vitals.watch(model, optimizer) as run:  # after the adapters are in place
    for _ in range(60):
        tokens = (torch.randint(32, (8, 1)) + torch.arange(16)) % 32  # learn to count
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)

print(f"Next: tensorvitals report {run.path}")
