"""The models that overhead is measured on."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary: int = 8192, width: int = 256) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(vocabulary, width), nn.Embedding(128, width)
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.size(1), device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.body = nn.Sequential(
            *conv_norm(inputs, outputs, 3, stride), nn.ReLU(), *conv_norm(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, 2)) if stride == 2 else None
        self.act = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.body(x) + (self.shortcut(x) if self.shortcut else x))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *conv_norm(3, 64, 3, 1),
        nn.ReLU(),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


def mlp() -> nn.Module:
    return nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(256, 256), nn.ReLU())))


class DistilGPT2(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm(tokens, use_cache=False).logits


class SmolLoRA(nn.Module):
    """SmolLM2-135M with adapters of rank 16 on all its linear layers but the head."""

    def __init__(self) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        super().__init__()
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.lm = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm(tokens, use_cache=False).logits


def short_token_batch() -> tuple[Tensor, Tensor]:
    return torch.randint(49152, (1, 128)), torch.randint(49152, (128,))


def token_batch() -> tuple[Tensor, Tensor]:
    return torch.randint(8192, (8, 128)), torch.randint(8192, (8 * 128,))


def image_batch() -> tuple[Tensor, Tensor]:
    return torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def vector_batch() -> tuple[Tensor, Tensor]:
    x = torch.randn(64, 256)
    return x, x.argmax(dim=1)


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]
    steps_a_turn: int  # about half a second's worth, so that flushing each turn is no extra cost
    limit: float


WORKLOADS = {
    "gpt": Workload(GPT, token_batch, 4, 1.03),
    "cnn": Workload(resnet18, image_batch, 2, 1.03),
    "mlp": Workload(mlp, vector_batch, 128, 1.15),
}
PRETRAINED = {
    "distilgpt2": Workload(DistilGPT2, short_token_batch, 1, 1.08),
    "lora": Workload(SmolLoRA, short_token_batch, 1, 1.05),
}


class Training:
    def __init__(self, workload: Workload) -> None:
        torch.manual_seed(0)
        self.model = workload.model()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=1e-4)
        self._batches = [workload.batch() for _ in range(61)]
        self._steps = 0

    def step(self) -> Tensor:
        x, y = self._batches[self._steps % len(self._batches)]
        self._steps += 1
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x).flatten(0, -2), y)
        loss.backward()
        self.optimizer.step()
        return loss
