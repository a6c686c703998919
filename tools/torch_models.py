"""BERT-base, ResNet-50 and GPT-2 in plain PyTorch, with random weights, at any size."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, is_causal: bool) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        parts = self.inward(x).split(self.outward.in_features, dim=2)
        q, k, v = (part.reshape(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.outward(mixed.transpose(1, 2).reshape(batch, length, width))


class Layer(nn.Module):
    """A transformer layer: post-norm in an encoder, and pre-norm in a decoder."""

    def __init__(self, width: int, heads: int, is_decoder: bool) -> None:
        super().__init__()
        gelu = nn.GELU("tanh" if is_decoder else "none")
        dense = nn.Sequential(nn.Linear(width, 4 * width), gelu, nn.Linear(4 * width, width))
        self.is_decoder = is_decoder
        self.branches = nn.ModuleList([Attention(width, heads, is_decoder), dense])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.branches)

    def forward(self, x: Tensor) -> Tensor:
        for branch, norm in zip(self.branches, self.norms, strict=True):
            x = x + branch(norm(x)) if self.is_decoder else norm(x + branch(x))
        return x


class Transformer(nn.Module):
    """BERT gives each token's state, and GPT-2 each token's logits."""

    def __init__(self, words: int, width: int, layers: int, heads: int, is_decoder: bool) -> None:
        super().__init__()
        self.is_decoder = is_decoder
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(512, width)
        self.layers = nn.Sequential(*(Layer(width, heads, is_decoder) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for table in self.words, self.positions:
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.positions.weight[: ids.shape[1]]
        if self.is_decoder:
            return functional.linear(self.norm(self.layers(x)), self.words.weight)
        return self.layers(self.norm(x))


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    norm = nn.BatchNorm2d(outputs)
    # These keep the activations near 1, and so within float16, through all layers.
    nn.init.kaiming_normal_(convolution.weight)
    nn.init.uniform_(norm.weight, 0.5, 1.0)
    nn.init.normal_(norm.bias, std=0.1)
    return [convolution, norm]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_convolution(width, 4 * width, 1),
        )
        is_plain = (inputs, stride) == (4 * width, 1)
        self.skip = nn.Sequential(*[] if is_plain else _convolution(inputs, 4 * width, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.skip(x), inplace=True)


def resnet(is_small: bool) -> tuple[nn.Module, Tensor]:
    channels, depths, pixels = (8, (1, 1), 32) if is_small else (64, (3, 4, 6, 3), 224)
    layers = [*_convolution(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    widths = [channels << stage for stage in range(len(depths))]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for block in range(depth):
            layers.append(Bottleneck(channels, width, 2 if stage and not block else 1))
            channels = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    return nn.Sequential(*layers), torch.randn(1, 3, pixels, pixels)


def _transformer(words: int, is_decoder: bool, is_small: bool) -> tuple[nn.Module, Tensor]:
    *sizes, length = (100, 32, 1, 2, 16) if is_small else (words, 768, 12, 12, 128)
    return Transformer(*sizes, is_decoder), torch.randint(sizes[0], (1, length))


def bert(is_small: bool) -> tuple[nn.Module, Tensor]:
    return _transformer(30522, False, is_small)


def gpt2(is_small: bool) -> tuple[nn.Module, Tensor]:
    return _transformer(50257, True, is_small)


MODELS = {"BERT-base": bert, "ResNet-50": resnet, "GPT-2": gpt2}
"""Each gives a module, and an input of batch 1."""
