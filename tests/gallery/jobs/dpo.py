"""TRL's direct preference optimization: counting up is preferred to counting down."""

import copy

from common import counting, llama, parse_arguments, split, text, tokenizer, trainer_options
from trl import DPOConfig, DPOTrainer

args = parse_arguments(steps=120, lr=1e-3)
rows = [
    {
        "prompt": text(range(start % 20, start % 20 + 3)),
        "chosen": " " + text(counting(start % 20 + 3, 4)),
        "rejected": " " + text(counting(start % 20 + 1, 4, stride=-1)),
    }
    for start in range(1000)
]
model = llama()
config = DPOConfig(**trainer_options(args, per_device_train_batch_size=8))
DPOTrainer(model, copy.deepcopy(model), config, processing_class=tokenizer(), **split(rows)).train()
