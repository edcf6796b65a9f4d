"""LoRA adapters on a frozen Llama, with a cosine schedule, under the Trainer."""

from common import llama, parse_arguments, token_dataset, trainer_options
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

args = parse_arguments(steps=150, lr=5e-3)
adapters = LoraConfig(target_modules="all-linear", lora_dropout=0.05, task_type="CAUSAL_LM")
model = get_peft_model(llama(initializer_range=0.1), adapters)
data = {"train_dataset": token_dataset(2400), "eval_dataset": token_dataset(64)}
Trainer(
    model, TrainingArguments(**trainer_options(args, lr_scheduler_type="cosine")), **data
).train()
