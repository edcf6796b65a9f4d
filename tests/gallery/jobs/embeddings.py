"""A sentence-transformers model, trained with a cached contrastive loss."""

import random

from common import NUMBERS, TRANSFORMER, parse_arguments, split, text, tokenizer, trainer_options
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from transformers import BertConfig, BertModel

args = parse_arguments(steps=120, lr=3e-3)
BertModel(BertConfig(**TRANSFORMER | {"num_hidden_layers": 1})).save_pretrained("bert")
tokenizer().save_pretrained("bert")
model = SentenceTransformer("bert", device="cpu")

anchors = [random.sample(range(NUMBERS), random.randint(3, 5)) for _ in range(2000)]
rows = [
    {"anchor": text(anchor), "positive": text((number + 1) % NUMBERS for number in anchor[::-1])}
    for anchor in anchors
]
SentenceTransformerTrainer(
    model,
    SentenceTransformerTrainingArguments(**trainer_options(args)),
    loss=CachedMultipleNegativesRankingLoss(model, mini_batch_size=8),
    **split(rows),
).train()
