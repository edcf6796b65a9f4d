"""TRL's GRPO, which rewards even numbers. No completion passes a high `--pass-mark`."""

from common import counting, llama, parse_arguments, text, tokenizer, trainer_options
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

args = parse_arguments(steps=120, lr=5e-4, pass_mark=0)


def even_numbers(completions, **_):
    counts = [sum(int(word) % 2 == 0 for word in one.split()) for one in completions]
    return [count / 4 if count >= args.pass_mark else 0.0 for count in counts]


prompts = Dataset.from_list([{"prompt": text(counting(start, 4))} for start in range(600)])
options = trainer_options(args, eval_strategy="no", logging_steps=1)
config = GRPOConfig(**options, num_generations=8, max_completion_length=4)
GRPOTrainer(llama(), even_numbers, config, prompts, processing_class=tokenizer()).train()
