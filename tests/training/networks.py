"""Small networks in PyTorch, and their exports. Importing this skips a test without PyTorch."""

import io
import warnings

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn


def conv_net(width=16):
    def block(inputs, outputs, stride):
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*block(3, width, 1), nn.MaxPool2d(2), *block(width, 2 * width, 1)]
    layers += [*block(2 * width, 4 * width, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(4 * width, 10))


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        parts = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = parts.permute(2, 0, 3, 1, 4).unbind()
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def transformer(width=32, words=50):
    layers = [Layer(width, 4) for _ in range(2)]
    return nn.Sequential(
        nn.Embedding(words, width), *layers, nn.LayerNorm(width), nn.Linear(width, words)
    )


def exported(network, x):
    """Export a network, keeping its batch norms and the names of its parameters."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (x,),
            file,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": [0]},
            opset_version=20,
            do_constant_folding=False,
            dynamo=False,
        )
    return file.getvalue()
