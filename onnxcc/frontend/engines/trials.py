"""Imports nodes only to infer their types. The ops are discarded afterwards.

So an engine's results have the sizes that generated code would give them, such as `batch*seq`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import onnx
from xdsl.ir import Block, Operation

from onnxcc.dialects import program
from onnxcc.dialects.attributes import TensorType
from onnxcc.dialects.builders.insertion import emit_located, fresh_symbol, nested
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.frontend.importer import Scope
from onnxcc.frontend.interface import declared_shape
from onnxcc.frontend.reader import element_type
from onnxcc.frontend.support import find_unsupported, require_supported


class Trial:
    def __init__(self, outer: Scope, block: Block) -> None:
        self.scope, self.block = replace(outer, values=outer.values.new_child()), block

    def run(self, node: onnx.NodeProto) -> list[Operation]:
        """The ops that the node becomes."""
        last = self.block.last_op
        if find_unsupported(self.scope.model.proto, [node]):
            self._assume(node)
        else:
            with self.scope.naming_tensors():
                self.scope.run_all([node])
        ops: list[Operation] = []
        op = self.block.first_op if last is None else last.next_op
        while op is not None:
            ops += op.walk()
            op = op.next_op
        return ops

    def tensor(self, name: str) -> Tensor:
        value = self.scope.lookup(name)
        assert isinstance(value, Tensor)
        return value

    def _assume(self, node: onnx.NodeProto) -> None:
        """Take the result types of an operator that only an engine knows from the model."""
        proto, names = self.scope.model.proto, list(filter(None, node.output))
        declared = {
            value.name: value
            for value in (*proto.graph.value_info, *proto.graph.output)
            if value.type.tensor_type.elem_type and value.type.tensor_type.HasField("shape")
        }
        if not declared.keys() >= set(names):
            require_supported(proto, [node])
        types = [_type_of(declared[name]) for name in names]
        op = emit_located(program.CallOp.of((), types, function=node.op_type, settings="{}"))
        for name, result in zip(names, op.results, strict=True):
            self.scope.define(name, Tensor(result))


def _type_of(value: onnx.ValueInfoProto) -> TensorType:
    sizes = [size if isinstance(size, int) else fresh_symbol() for size in declared_shape(value)]
    return TensorType.of(element_type(value.type.tensor_type.elem_type), sizes)


@contextlib.contextmanager
def trying(scope: Scope) -> Iterator[Trial]:
    with nested(sealed=True) as block:
        yield Trial(scope, block)
    block.drop_all_references()
