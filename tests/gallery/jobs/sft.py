"""TRL's supervised fine-tuning, with padding or packing, and gradient accumulation."""

import random

from common import counting, llama, parse_arguments, split, text, tokenizer, trainer_options
from trl import SFTConfig, SFTTrainer

args = parse_arguments(steps=120, lr=5e-3, packing="")
rows = [{"text": text(counting(start, random.randint(8, 14)))} for start in range(1500)]
options = trainer_options(args, per_device_train_batch_size=8, gradient_accumulation_steps=2)
if args.packing:
    options |= {"packing": True, "packing_strategy": args.packing, "max_length": 48}
SFTTrainer(llama(), SFTConfig(**options), processing_class=tokenizer(), **split(rows)).train()
