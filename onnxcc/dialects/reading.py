"""Reads IR that a user may have edited, and reports each error with its line and column."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import ParseError, VerifyException

from onnxcc.dialects.module import ModuleParser, OrderError, verify
from onnxcc.errors import CompileError
from onnxcc.system.recursion import make_room

_PLAIN_FAULTS = (VerifyException, CompileError)
"""Errors whose messages are meant for users. Any other error means that an op is malformed."""
_QUOTES = re.compile(r'//.*|"(?:[^"\\\n\v\f]|\\["nt\\]|\\[0-9A-Fa-f]{2})*"|"')
"""Matches comments, strings and stray quotes. A stray quote costs xDSL's lexer exponential time."""
_DEEPEST = 600
"""More nested regions than any model within the limits on nesting has."""


class OpError(CompileError):
    """A fault that a pass finds in one op. `Source.placing_faults` adds its place."""

    def __init__(self, op: Operation, problem: str) -> None:
        super().__init__(f"{op.name}: {problem}")
        self.op = op


@dataclass(frozen=True)
class Source:
    """A module, and the text that it was read from."""

    module: ModuleOp
    text: str
    file_name: str
    starts: Mapping[Operation, int]

    @contextmanager
    def placing_faults(self) -> Iterator[None]:
        try:
            yield
        except OpError as error:
            if error.op not in self.starts:  # a pass made it
                raise
            raise _fault(self.text, self.file_name, self.starts[error.op], str(error)) from None


def _fault(text: str, file_name: str, offset: int, cause: str) -> CompileError:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return CompileError(f"{file_name}:{line}:{column}: {cause}")


class _Reader(ModuleParser):
    def __init__(self, text: str) -> None:
        self.starts: dict[Operation, int] = {}
        super().__init__(text)

    def parse_operation(self) -> Operation:
        start = self.pos
        try:
            op = super().parse_operation()
        except (ParseError, MemoryError, RecursionError):
            raise
        except Exception as error:
            self.raise_error(_cause(error), start, start + 1)
        self.starts[op] = start
        return op


def read_module(text: str, file_name: str) -> Source:
    fault = partial(_fault, text, file_name)
    for token in _QUOTES.finditer(text):
        if token[0] == '"':
            raise fault(token.start(), "this string has no closing quote, or an unknown escape")
    steps = (1 if brace == "{" else -1 for brace in re.findall("[{}]", _QUOTES.sub("", text)))
    make_room(min(max(itertools.accumulate(steps), default=0), _DEEPEST))
    try:
        reader = _Reader(text)
        module = reader.parse_module()
    except ParseError as error:
        cause = error.msg.replace("Could not parse entire input!", "an op should start here")
        raise fault(error.span.start, " ".join(cause.split())) from None
    except RecursionError:
        raise CompileError(f"{file_name}: it is nested too deeply") from None
    if (found := find_fault(module)) is not None:
        raise fault(reader.starts.get(found[0], 0), f"{found[0].name}: {found[1]}")
    return Source(module, text, file_name, reader.starts)


def find_fault(module: ModuleOp) -> tuple[Operation, str] | None:
    """The first op that does not verify, and why."""
    try:
        verify(module)
    except OrderError as error:
        return error.op, str(error).removeprefix(f"{error.op.name} ")
    except Exception:
        for op in module.walk(region_first=True):  # xDSL does not say which op it was
            try:
                op.verify()
            except Exception as error:
                return op, _cause(error)
        return module, "its ops do not belong together"
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, _PLAIN_FAULTS):
        return " ".join(str(error).split())
    return "an operand, a property or a type is missing or of the wrong kind"
