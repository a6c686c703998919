"""Transformers, ResNet-50 and MobileNetV2 in plain PyTorch, with random weights, at any size."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional


class CausalAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not torch.jit.is_tracing():
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        # The exporter's own mask is float32, which would turn all that follows into float32.
        length = int(q.shape[-2])
        mask = torch.full((length, length), -torch.inf, dtype=q.dtype, device=q.device).triu(1)
        return functional.scaled_dot_product_attention(q, k, v, mask)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, is_causal: bool) -> None:
        super().__init__()
        self.heads = heads
        self.attend = CausalAttention() if is_causal else functional.scaled_dot_product_attention
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        parts = self.inward(x).split(self.outward.in_features, dim=2)
        q, k, v = (part.reshape(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        return self.outward(self.attend(q, k, v).transpose(1, 2).reshape(batch, length, width))


class Layer(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, width: int, heads: int, is_causal: bool) -> None:
        super().__init__()
        dense = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.branches = nn.ModuleList([Attention(width, heads, is_causal), dense])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.branches)

    def forward(self, x: Tensor) -> Tensor:
        for branch, norm in zip(self.branches, self.norms, strict=True):
            x = x + branch(norm(x))
        return x


class Gpt2(nn.Module):
    """Gives each token's logits, from tied embeddings."""

    def __init__(self, words: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(512, width)
        self.layers = nn.Sequential(*(Layer(width, heads, True) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for table in self.words, self.positions:
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.positions.weight[: ids.shape[1]]
        return functional.linear(self.norm(self.layers(x)), self.words.weight)


def _rms_norm(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


class DecodingLayer(nn.Module):
    """One token through a layer of Llama's kind, whose heads share a cache in groups."""

    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = (1, 1), (1, 1), (1, 8), (4, 1)
        linears = (nn.Linear(inputs * width, outputs * width, False) for inputs, outputs in sizes)
        self.query, self.outward, self.up, self.down = linears

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        _, groups, _, depth = keys.shape
        queries = self.query(_rms_norm(x)).reshape(1, groups, -1, depth)
        mixed = functional.scaled_dot_product_attention(queries, keys, values)
        x = x + self.outward(mixed.reshape(x.shape))
        gates, features = self.up(_rms_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gates) * features)


class DecodingStep(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecodingLayer(width) for _ in range(layers))

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x, keys[number], values[number])
        return x


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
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


def resnet_50(is_small: bool) -> nn.Module:
    channels, depths = (8, (1, 1)) if is_small else (64, (3, 4, 6, 3))
    layers = [*_convolution(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    widths = [channels << stage for stage in range(len(depths))]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for block in range(depth):
            layers.append(Bottleneck(channels, width, 2 if stage and not block else 1))
            channels = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    return nn.Sequential(*layers)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide, self.has_skip = inputs * expansion, (inputs, stride) == (outputs, 1)
        self.branch = nn.Sequential(
            *[*_convolution(inputs, wide, 1), nn.ReLU6(inplace=True)] * (expansion > 1),
            *_convolution(wide, wide, 3, stride, groups=wide),
            nn.ReLU6(inplace=True),
            *_convolution(wide, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x) if self.has_skip else self.branch(x)


def mobilenet_v2(is_small: bool) -> nn.Module:
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    channels, layers = 32, [*_convolution(3, 32, 3, 2), nn.ReLU6(inplace=True)]
    for stage, (outputs, blocks, stride) in enumerate(stages[:2] if is_small else stages):
        for block in range(blocks):
            expansion, step = 6 if stage else 1, 1 if block else stride
            layers.append(InvertedResidual(channels, outputs, expansion, step))
            channels = outputs
    layers += [*_convolution(channels, 4 * channels, 1), nn.ReLU6(inplace=True)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * channels, 1000)
    return nn.Sequential(*layers, *head)
