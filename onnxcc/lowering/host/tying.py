"""Updates in place: a buffer that starts as a copy takes over its source, if that is then dead."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from onnxcc.dialects import loop
from onnxcc.lowering.host.liveness import Liveness, buffer_of, is_owned, nested_steps


def tie_buffers(module: ModuleOp) -> None:
    """Only a run can tell if an input may be written, so a buffer that copies one is left alone."""
    block = module.body.block
    copies = [
        (op, op.source, op.initializer)
        for op in nested_steps(block)
        if isinstance(op, loop.AllocOp) and op.source is not None and is_owned(op.source)
    ]
    if not copies:
        return
    live_at = Liveness(block).live_at
    tied = [each for each in copies if buffer_of(each[1]) not in live_at[each[0].result]]
    for op, _, initializer in tied:
        assert initializer is not None
        Rewriter.erase_op(initializer)
        [source] = op.operands  # an earlier tie may have replaced it
        if source.type != op.result.type:
            reuse = loop.ReuseOp.of([source], [op.result.type])
            reuse.location, reuse.result.name_hint = initializer.location, op.result.name_hint
            assert op.parent is not None
            op.parent.insert_op_before(reuse, op)
            source = reuse.result
        op.result.replace_all_uses_with(source)
        Rewriter.erase_op(op)
