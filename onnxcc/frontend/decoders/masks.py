"""Lets a causal mask that was written for a whole prompt serve a prompt in chunks."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx

from onnxcc.dialects.builders import tensors
from onnxcc.dialects.builders.arithmetic import maximum
from onnxcc.dialects.builders.tensors import Tensor, iota
from onnxcc.frontend.decoders.inputs import Tokens
from onnxcc.frontend.importer import Scope
from onnxcc.frontend.ops.shapes import expand


@dataclass(frozen=True)
class StepScope(Scope):
    """Imports a decoder for `tokens`.

    For MultiHeadAttention, onnxruntime-genai expands a mask of [n, n] to [n, total]. That is valid
    for one token, whose column then covers the past too, and for an empty past. So the first column
    is made to cover the past in every case.
    """

    tokens: Tokens = field(kw_only=True)

    def _run(self, node: onnx.NodeProto) -> None:
        count, position, total = self.tokens.count, self.tokens.position, self.tokens.total
        match [self.values.get(name) for name in node.input] if node.op_type == "Expand" else []:
            case [Tensor() as mask, Tensor() as sizes] if (
                count != 1
                and mask.shape[-2:] == (count, count)
                and (shape := sizes.known) is not None
                and shape.ravel().tolist()[-1:] == [total]
            ):
                wide = tensors.gather(mask, maximum(iota(total) - position, 0), mask.rank - 1)
                self.define(node.output[0], expand(wide, tensors.as_dims(sizes)))
            case _:
                super()._run(node)
