"""What it takes to write a rewrite pattern of one's own. docs/debugging.md has the guide.

A pattern looks at ops through `Op` and `producer`, and builds their replacement with `onnxcc.ops`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp

from onnxcc import cache
from onnxcc.devtools.opt import SUMMARIES, pass_table
from onnxcc.dialects import graph
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.passes import Level, Pass
from onnxcc.rewrites.custom import USER_PASSES, Op, apply, view
from onnxcc.rewrites.driver import Patterns

__all__ = ["Op", "producer", "rewrite"]


PatternT = TypeVar("PatternT", bound=Callable[[Op], Tensor | None])


def producer(x: Tensor) -> Op | None:
    """The op that computes `x`. None for an input, a constant or the result of control flow."""
    return view(op) if isinstance(op := x.value.owner, graph.TensorOp) else None


def rewrite(name: str) -> Callable[[PatternT], PatternT]:
    """Make a function a pass of level 1, in place of any that it has registered as `name` before.

    The function is given each op once, in order. It returns a tensor to replace the op's result,
    with the same element type and shape, or None to leave the op as it is.
    """
    if not isinstance(name, str):
        raise TypeError('give the pattern\'s name: @rewrite("my-pattern")')
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise ValueError(f"{name!r} is no name for a pass: use up to 64 letters, digits and dashes")
    if name not in USER_PASSES and name in pass_table():
        raise ValueError(f"'{name}' is one of the compiler's passes: choose another name")

    def register(function: PatternT) -> PatternT:
        def pattern(op: graph.TensorOp) -> Tensor | None:
            return apply(name, function, op)

        def run(module: ModuleOp) -> None:
            Patterns([pattern], once=True).apply(module)

        USER_PASSES[name] = Pass(name, Level.BASIC, run)
        SUMMARIES[name] = (function.__doc__ or "").strip().partition("\n")[0]
        cache.USER_PATTERNS.add(name)
        return function

    return register
