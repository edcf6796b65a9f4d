"""A Mixtral with its load-balancing loss, under the Trainer."""

from common import TRANSFORMER, parse_arguments, token_dataset, trainer_options
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments

args = parse_arguments(steps=150, lr=3e-3)
routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
model = MixtralForCausalLM(MixtralConfig(**TRANSFORMER, **routing))
data = {"train_dataset": token_dataset(2400), "eval_dataset": token_dataset(64)}
Trainer(model, TrainingArguments(**trainer_options(args)), **data).train()
