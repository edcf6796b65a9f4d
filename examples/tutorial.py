"""The script of docs/tutorial.md. It has a bug on purpose, which the tutorial finds and fixes."""

import torch
import torch.nn.functional as F
from torch import nn

import tensorvitals as vitals


class Classifier(nn.Module):
    """Classify a text by the mean embedding of its tokens. Token 0 is padding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 32, padding_idx=0)
        self.pool = MeanPool()
        self.head = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 2))

    def forward(self, tokens):
        return self.head(self.pool(self.embed(tokens), tokens != 0))


class MeanPool(nn.Module):
    def forward(self, vectors, mask):
        lengths = mask.sum(dim=1, keepdim=True)
        return vectors.sum(dim=1) / lengths


def load_texts():
    """Stand in for a data set: 6,400 texts of up to 12 tokens, whose label shifts their tokens."""
    labels = torch.randint(2, (6400,))
    tokens = torch.randint(1, 70, (6400, 12)) + 30 * labels[:, None]
    lengths = torch.randint(4, 13, (6400, 1))
    lengths[4242] = 0
    return tokens * (torch.arange(12) < lengths), labels


def main():
    torch.manual_seed(0)
    tokens, labels = load_texts()
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with vitals.watch(model, optimizer, name="tutorial") as run:
        for rows in torch.arange(len(tokens)).split(32):
            run.set_sample_ids(rows)
            loss = F.cross_entropy(model(tokens[rows]), labels[rows])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
    print(f"final loss: {loss.item():.2f}")


if __name__ == "__main__":
    main()
