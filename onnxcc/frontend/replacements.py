"""Matches the values that a caller gives for initializers with the model's tensors."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from onnxcc.cache.snapshots import Replacement
from onnxcc.dialects.dtypes import Array
from onnxcc.errors import CompileError
from onnxcc.frontend.arrays import element_type
from onnxcc.frontend.wire import OWN_BYTES


def vacate(
    graph: onnx.GraphProto, replacements: Mapping[str, Replacement]
) -> list[tuple[onnx.TensorProto, Array]]:
    """Take the data and the shape from each replaced tensor, and pair it with its new value.

    As in ONNX Runtime, the main graph's Constant nodes count as initializers, and a shared
    initializer that the model lacks is ignored, since one set of options may serve several models.
    """
    tensors = _constants(graph) if replacements else {}
    pairs = []
    for name, replacement in replacements.items():
        if (tensor := tensors.get(name)) is not None:
            _require_fit(name, tensor, replacement)
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type))
            pairs.append((tensor, replacement.array))
        elif replacement.is_external:
            raise CompileError(f"cannot replace the initializer {name!r}: the model has none")
    return pairs


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    tensors = {
        name: attribute.t
        for node in graph.node
        if node.op_type == "Constant"
        for name, attribute in zip(node.output, node.attribute, strict=False)
        if attribute.HasField("t")
    }
    return tensors | {tensor.name: tensor for tensor in graph.initializer}


def _require_fit(name: str, tensor: onnx.TensorProto, replacement: Replacement) -> None:
    subject = f"cannot replace the initializer {name!r}"
    array, dtype, shape = replacement.array, element_type(tensor.data_type), list(tensor.dims)
    if array.dtype != dtype.numpy or (replacement.is_external and list(array.shape) != shape):
        own, given = f"{dtype.numpy}{shape}", f"{array.dtype}{list(array.shape)}"
        raise CompileError(f"{subject}, which is {own}, with {given}")
    is_inline = any(entry.value == OWN_BYTES for entry in tensor.external_data)
    if replacement.is_external and (is_inline or tensor.data_location != tensor.EXTERNAL):
        raise CompileError(f"{subject}: it is not external data, so use add_initializer")
