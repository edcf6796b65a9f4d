"""What the jobs share: their options, small data sets, and a tiny language model."""

import argparse
import random

import torch
from datasets import Dataset
from sklearn.datasets import load_digits
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

NUMBERS = 24
VOCABULARY = ["<pad>", "<eos>", *map(str, range(NUMBERS))]
TRANSFORMER = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 1,
}


def parse_arguments(**defaults):
    """Return the script's options, and seed every generator."""
    parser = argparse.ArgumentParser()
    for name, default in {"seed": 0, **defaults}.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    args = parser.parse_args()
    set_seed(args.seed)
    return args


def trainer_options(args, **changes):
    return {
        "output_dir": "out",
        "seed": args.seed,
        "max_steps": args.steps,
        "learning_rate": args.lr,
        "warmup_steps": 10,
        "logging_steps": 5,
        "eval_strategy": "steps",
        "eval_steps": args.steps // 5,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 64,
        "report_to": "tensorboard",
        "save_strategy": "no",
        "disable_tqdm": True,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "bf16": False,
    } | changes


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def llama(**changes):
    return LlamaForCausalLM(LlamaConfig(**TRANSFORMER | changes))


def counting(start, length, stride=1):
    """Return numbers that count on from `start`. One in five is a jump to a random number."""
    numbers = [start % NUMBERS]
    while len(numbers) < length:
        jumps = random.random() < 0.2
        numbers.append(random.randrange(NUMBERS) if jumps else (numbers[-1] + stride) % NUMBERS)
    return numbers


def text(numbers):
    return " ".join(map(str, numbers))


def token_ids(rows, length=12):
    offset = len(VOCABULARY) - NUMBERS
    return torch.tensor([counting(random.randrange(NUMBERS), length) for _ in range(rows)]) + offset


def token_dataset(rows):
    return [{"input_ids": row, "labels": row} for row in token_ids(rows)]


def split(rows):
    """Return the trainer's arguments for these rows, of which 64 are held out."""
    return {
        "train_dataset": Dataset.from_list(rows[64:]),
        "eval_dataset": Dataset.from_list(rows[:64]),
    }


def digits():
    """Return a loader of scikit-learn's 8×8 digits, from 0 to 1, and a held-out batch."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    images = images[order].float() / 16
    labels = labels[order]
    training = torch.utils.data.TensorDataset(images[197:], labels[197:])
    return torch.utils.data.DataLoader(training, 32, shuffle=True), (images[:197], labels[:197])
