"""The values that a module's symbols have in one run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from onnxcc.dialects import dims, program
from onnxcc.dialects.attributes import shape_of, tensor_type
from onnxcc.dialects.dims import Atom, Dim
from onnxcc.lowering.host.liveness import steps
from onnxcc.lowering.partition.estimates import typical


class Sizes:
    def __init__(self, module: ModuleOp) -> None:
        """Gives `module` an output for each size that depends on data, outside control flow."""
        self.known: dict[Atom, Dim] = {}
        self._inputs = [op for op in module.ops if isinstance(op, program.InputOp)]
        self._outputs: dict[str, Atom] = {}
        self._definitions: dict[Atom, Dim] = {}
        taken = {op.port.data for op in module.ops if isinstance(op, program.PortOp)}
        for op in list(steps(module.body.block)):
            if not isinstance(op, program.BindOp):
                continue
            if op.size is not None:
                self._definitions[op.bound] = op.size.data
            elif (name := f"size {op.bound.key}") not in taken:
                self._outputs[name] = op.bound
                module.body.block.add_op(program.OutputOp.of(op.operands, port=name, axes=()))

    def learn(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for op in self._inputs:
            if op.holds is program.Part.WHOLE and inputs.get(op.port.data) is not None:
                for size, given in zip(op.type.shape, np.shape(inputs[op.port.data]), strict=False):
                    if (symbol := dims.as_atom(size)) is not None:
                        self.known[symbol] = given
        for name in self._outputs.keys() & outputs.keys():
            self.known[self._outputs[name]] = int(outputs[name])
        for symbol, definition in self._definitions.items():
            if isinstance(size := dims.substitute(definition, self.known), int):
                self.known[symbol] = size

    def type_of(self, value: SSAValue) -> str:
        """A value's type as text, with numbers for the symbols that are known."""
        shape = ", ".join(str(dims.substitute(size, self.known)) for size in shape_of(value))
        return f"{tensor_type(value).text().partition('[')[0]}[{shape}]"

    def is_exact(self, value: SSAValue) -> bool:
        return self.known.keys() >= set(dims.symbols(*shape_of(value)))

    def bytes_of(self, value: SSAValue) -> int:
        """A value's size in bytes. An unknown symbol counts as it does for the memory planner."""
        type_ = tensor_type(value)
        return typical(dims.substitute(type_.size, self.known)) * type_.dtype.bytes
