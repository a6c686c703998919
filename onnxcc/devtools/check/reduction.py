"""Test-case reduction: shrinks a case that is wrong or crashes to the few nodes that cause it.

Fetching an inner tensor would prevent the rewrites and the fusion around it, and so hide the fault.
Instead each trial compiles a range of the model's nodes as it is, with the peer's values for the
tensors that enter it. Bisecting the range costs about two compilations of the whole.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import numpy as np
import onnx

from onnxcc.compiler import Compilation
from onnxcc.devtools.check.cases import Case, Shapes, results
from onnxcc.devtools.check.runners import OwnCrash, PeerError, in_compiler
from onnxcc.devtools.check.trials import Trials
from onnxcc.dialects.program import OutputOp, Part
from onnxcc.errors import CompileError
from onnxcc.frontend.ordering import names_read
from onnxcc.options import Options

MOST_SINGLE_TRIALS = 24
"""Up to this many nodes, or outputs, are each tried on their own."""
LONGEST_SHAPE = 16
"""Integer vectors up to this long are taken for shapes or axes, which a part needs as constants."""

Nodes = Sequence[onnx.NodeProto]


def reduce(case: Case, trials: Trials) -> Case:
    """The earliest part that shows the fault. Its last node is the first that differs."""
    trials.progress("fetching the peer's tensors")
    search = _Search(case, trials)
    search.halve()
    search.trim()
    search.keep_one_output()
    search.drop_single_nodes()
    return search.smallest


class _Search:
    def __init__(self, case: Case, trials: Trials) -> None:
        self.case, self.trials = case, trials
        self.nodes: Nodes = case.steps
        self.smallest = case
        """The part that `nodes` make up."""
        probed = case.cut(results(case.steps))
        try:
            values = trials.peer.run(probed)
        except PeerError:
            if not trials.seeks_crash:
                raise
            values = {}  # each part then starts at the model's inputs
        self.values = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
        try:
            self.shapes = in_compiler(_symbolic_shapes, probed, trials.options)
        except (CompileError, OwnCrash):
            self.shapes = {}

    def narrow_to(self, nodes: Nodes, outputs: Sequence[str] = ()) -> bool:
        """Go on with only these nodes, if they show the fault."""
        inside, made = set(map(id, nodes)), results(nodes)
        if not outputs:
            others = (node for node in self.case.steps if id(node) not in inside)
            wanted = set(self.case.outputs).union(*map(names_read, others))
            outputs = [name for name in made if name in wanted]
        given = {name: self.values[name] for name in sorted(self.values.keys() - set(made))}
        shapes = [name for name, array in given.items() if _may_be_shape(array)]
        part = self.case.cut(outputs, given, self.shapes).freezing(shapes)
        self.trials.progress(f"trying {len(nodes)} of {len(self.case.steps)} nodes")
        if not (outputs and self.trials.shows_fault(part)):
            return False
        kept = set(results(part.nodes))
        self.nodes = [node for node in nodes if kept.intersection(node.output)]
        self.smallest = part
        return True

    def halve(self) -> None:
        while middle := len(self.nodes) // 2:
            if not (self.narrow_to(self.nodes[:middle]) or self.narrow_to(self.nodes[middle:])):
                return

    def trim(self) -> None:
        """For a fault that needs both halves: find the earliest end, then the latest start."""
        nodes = self.nodes
        ends = range(len(nodes) // 2 + 1, len(nodes))
        bisect.bisect_left(ends, True, key=lambda end: self.narrow_to(nodes[:end]))
        nodes = self.nodes
        starts = range(1, len(nodes))
        bisect.bisect_left(starts, True, key=lambda start: not self.narrow_to(nodes[start:]))

    def keep_one_output(self) -> None:
        if len(outputs := self.smallest.outputs) > 1:
            for name in reversed(outputs[-MOST_SINGLE_TRIALS:]):
                if self.narrow_to(self.nodes, [name]):
                    return

    def drop_single_nodes(self) -> None:
        for node in self.nodes[:-1] if len(self.nodes) <= MOST_SINGLE_TRIALS else ():
            rest = [each for each in self.nodes if each is not node]
            outputs = [name for name in self.smallest.outputs if name not in node.output]
            if outputs and len(rest) < len(self.nodes):
                self.narrow_to(rest, outputs)


def _may_be_shape(array: np.ndarray[tuple[int, ...], np.dtype[np.generic]]) -> bool:
    return array.dtype == np.int64 and array.ndim <= 1 and array.size <= LONGEST_SHAPE


def _symbolic_shapes(probed: Case, options: Options) -> Shapes:
    """Shapes that keep the model's dynamic sizes dynamic, so that its parts get the same code."""
    module = Compilation(probed.model, options).module
    return {
        op.port.data: [size if isinstance(size, int) else str(size) for size in op.type.shape]
        for op in module.ops
        if isinstance(op, OutputOp) and op.holds is Part.WHOLE
    }
