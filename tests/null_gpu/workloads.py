"""Models at their full size, for the null GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[], torch.Tensor]  # runs the model on a new batch


def gpt2():
    """124M parameters in float32, on 8 sequences of 1,024 tokens."""
    import transformers

    config = transformers.GPT2Config(use_cache=False, activation_function="gelu_pytorch_tanh")
    with torch.device("cuda"):
        return _language_model(transformers.GPT2LMHeadModel(config), 8, 1024)


def llama(layers=32):
    """The shape of Llama 3's 8B model in bfloat16, on one sequence of 2,048 tokens."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return _language_model(model, 1, 2048)


def lora(layers=32):
    """`llama`, with adapters of rank 16 on all linear layers."""
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return _language_model(peft.get_peft_model(llama(layers).model, config), 1, 2048)


def qlora(layers=32):
    """`lora`, with two frozen values in each uint8, as bitsandbytes stores them."""
    workload = lora(layers)
    for name, module in workload.model.named_modules():
        if name.endswith("base_layer"):
            packed = module.weight.new_empty(module.weight.numel() // 2, 1, dtype=torch.uint8)
            module.weight = nn.Parameter(packed, requires_grad=False)
            module.__class__ = _PackedLinear
    return workload


def resnet50():
    """On 256 images of 224 by 224 pixels, with channels last."""
    with torch.device("cuda"):
        layers = [*_conv_and_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        channels = 64
        for width, depth, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            rest = (_Bottleneck(4 * width, width, 1) for _ in range(depth - 1))
            layers.append(nn.Sequential(_Bottleneck(channels, width, stride), *rest))
            channels = 4 * width
        layers += nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
        labels = torch.zeros(256, dtype=torch.int64)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def loss():
        images = torch.empty(256, 3, 224, 224, device="cuda", memory_format=torch.channels_last)
        return F.cross_entropy(model(images), labels)

    return Workload(model, loss)


def _language_model(model, sequences, tokens):
    ids = torch.zeros(sequences, tokens, dtype=torch.int64, device="cuda")

    def loss():
        mask = torch.ones_like(ids)
        return model(input_ids=ids.clone(), attention_mask=mask, labels=ids.clone()).loss

    return Workload(model.train(), loss)


class _PackedLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, x.new_empty(self.out_features, self.in_features))


class _Convolution(torch.autograd.Function):
    """Has the true shapes, and one launch for each result. The null GPU has no cuDNN."""

    @staticmethod
    def forward(context, x, weight, stride):
        context.save_for_backward(x, weight)
        shape = len(x), len(weight), x.size(2) // stride, x.size(3) // stride
        layout = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
        return torch.empty(shape, device=x.device, **layout).zero_()

    @staticmethod
    def backward(context, gradient):
        return *map(torch.zeros_like, context.saved_tensors), None


class _Conv2d(nn.Conv2d):
    def forward(self, x):
        return _Convolution.apply(x, self.weight, self.stride[0])


def _conv_and_norm(inputs, outputs, size, stride=1):
    return _Conv2d(inputs, outputs, size, stride, bias=False), nn.BatchNorm2d(outputs)


class _Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.conv1, self.bn1 = _conv_and_norm(inputs, width, 1)
        self.conv2, self.bn2 = _conv_and_norm(width, width, 3, stride)
        self.conv3, self.bn3 = _conv_and_norm(width, 4 * width, 1)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if inputs != 4 * width:
            self.downsample = nn.Sequential(*_conv_and_norm(inputs, 4 * width, 1, stride))

    def forward(self, x):
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)
