"""The sizes that a run had and the branches that it took, as probes in the host program tell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from onnxcc.dialects import dims, program
from onnxcc.dialects.attributes import dtype_of, shape_of, tensor_type
from onnxcc.dialects.dims import Atom, Dim, Symbol
from onnxcc.dialects.module import bound_symbols, loop_symbols, tensor_blocks
from onnxcc.lowering.host.liveness import nested_steps
from onnxcc.lowering.host.profiling import ProbeOp
from onnxcc.lowering.partition.estimates import typical
from onnxcc.runtime.launches import Launch


class Sizes:
    def __init__(self, module: ModuleOp) -> None:
        """Gives `module` a probe for each symbol, and for each branch and each loop's body."""
        self._ops = list(nested_steps(module.body.block))
        self._probed: list[Symbol | Block] = []
        self._skipped: set[Block] = set()
        self._least: dict[Atom, Dim] = {}
        self._most: dict[Atom, Dim] = {}
        for block in tensor_blocks(module):
            for op in list(block.ops):
                symbols = [each for each in bound_symbols(op) if each not in loop_symbols(op)]
                block.insert_ops_after(list(map(self._probe, symbols)), op)
            if isinstance(holder := block.parent_op(), program.IfOp | program.WhileOp):
                assert block.first_op is not None
                probes = [self._probe(block), *map(self._probe, loop_symbols(holder))]
                block.insert_ops_before(probes, block.first_op)

    def _probe(self, subject: Symbol | Block) -> ProbeOp:
        self._probed.append(subject)
        size = subject.dim if isinstance(subject, Symbol) else 0
        return ProbeOp.of((), (), number=len(self._probed) - 1, size=size)

    def observe(self, launches: Iterable[Launch]) -> None:
        """Learn from what the probes reported in one run."""
        seen: dict[Symbol | Block, list[int]] = defaultdict(list)
        for launch in launches:
            if launch.site < 0:
                seen[self._probed[-1 - launch.site]].append(launch.operations)
        self._skipped = {x for x in self._probed if isinstance(x, Block) and x not in seen}
        for symbol, values in seen.items():
            if isinstance(symbol, Symbol):
                self._least[symbol], self._most[symbol] = min(values), max(values)

    def infer(self, inputs: Mapping[str, Any]) -> None:
        """Without a run, learn the sizes that follow from the inputs' shapes."""
        known = self._least = self._most
        for op in self._ops:
            if isinstance(op, program.BindOp) and op.size is not None:
                if isinstance(size := dims.substitute(op.size.data, known), int):
                    known[op.bound] = size
            elif isinstance(op, program.InputOp) and op.holds is program.Part.WHOLE:
                given = np.shape(inputs.get(op.port.data, 0))
                for size, value in zip(op.type.shape, given, strict=False):
                    if (symbol := dims.as_atom(size)) is not None:
                        known[symbol] = value

    def is_reached(self, block: Block | None) -> bool:
        """Whether the run came to `block`. Without a run, every block counts."""
        while block is not None and block not in self._skipped:
            block = block.parent_block()
        return block is None

    def shape(self, value: SSAValue) -> list[Dim]:
        """A value's shape, as far as it is known. An axis that varies in a loop has its largest."""
        ends = ([dims.substitute(x, k) for x in shape_of(value)] for k in (self._least, self._most))
        return [
            max(first, last) if isinstance(first, int) and isinstance(last, int) else last
            for first, last in zip(*ends, strict=True)
        ]

    def type_of(self, value: SSAValue) -> str:
        shape = ", ".join(map(str, self.shape(value)))
        return f"{tensor_type(value).text().partition('[')[0]}[{shape}]"

    def is_exact(self, value: SSAValue) -> bool:
        return all(isinstance(size, int) for size in self.shape(value))

    def bytes_of(self, value: SSAValue) -> int:
        """A value's size in bytes. An unknown symbol counts as it does for the memory planner."""
        return typical(dims.product(self.shape(value))) * dtype_of(value).bytes
