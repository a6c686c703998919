"""The insertion point for new ops. It is implicit, so that `a + b` can emit an op."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import element_of
from onnxcc.dialects.base import Op, node_location
from onnxcc.dialects.dims import Atom, Dim, Poly, Symbol
from onnxcc.dialects.module import block_of

T = TypeVar("T")
OpT = TypeVar("OpT", bound=Operation)


@dataclass
class Session:
    """The state that all scopes inside one `building` block share."""

    location: LocationAttr = UNKNOWN_LOC
    inserted: list[Operation] | None = None
    """When set, this list records each inserted op."""
    indices: dict[SSAValue, Dim] = field(default_factory=dict)
    """The index expression that stands for each integer value."""
    symbol_names: set[str] = field(default_factory=lambda: set(dims.FUNCTIONS))
    symbol_values: dict[Atom, SSAValue] | None = None
    """The value of each symbol. Set only in the kernel dialect, where indices become arithmetic."""
    strings: dict[str, int] = field(default_factory=lambda: {"": 0})
    """The handle of each constant string, which is its position here."""


@dataclass
class Scope:
    block: Block
    session: Session
    parent: Scope | None = None
    before: Operation | None = None
    sealed: bool = True
    """Whether pure scalar ops may not be hoisted out of this block."""
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def insert(self, op: OpT) -> OpT:
        if self.before is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.before)
        if self.session.inserted is not None:
            self.session.inserted.append(op)
        return op

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def recall(self, key: Hashable) -> Any:
        scope: Scope | None = self
        while scope is not None and key not in scope.memo:
            scope = scope.parent
        return scope and scope.memo[key]


_current: ContextVar[Scope] = ContextVar("scope")
current: Callable[[], Scope] = _current.get


class _Entered(Generic[T]):
    """Makes a scope the current one. A generator would take four times as long."""

    def __init__(self, scope: Scope, value: T) -> None:
        self.scope, self.value = scope, value

    def __enter__(self) -> T:
        self.token = _current.set(self.scope)
        return self.value

    def __exit__(self, *_: object) -> None:
        _current.reset(self.token)


def building(block: Block, before: Operation | None = None) -> _Entered[Session]:
    """Start to build in `block`, at its end or `before` an op."""
    session = Session(UNKNOWN_LOC if before is None else before.location)
    return _Entered(Scope(block, session, before=before), session)


def nested(types: Sequence[Attribute] = (), *, sealed: bool = False) -> _Entered[Block]:
    """Build a new block, for an op that is inserted afterwards."""
    outer, block = current(), Block(arg_types=types)
    return _Entered(Scope(block, outer.session, outer, sealed=sealed), block)


def resumed(scope: Scope) -> _Entered[None]:
    """Resume building at the end of an earlier scope's block."""
    return _Entered(scope, None)


@contextmanager
def located(location: str | LocationAttr) -> Iterator[None]:
    """Mark the ops built meanwhile as coming from one ONNX node."""
    session = current().session
    outer = session.location
    session.location = node_location(location) if isinstance(location, str) else location
    try:
        yield
    finally:
        session.location = outer


def emit(op: OpT) -> OpT:
    return current().insert(op)


def emit_located(op: OpT) -> OpT:
    op.location = current().session.location
    return emit(op)


def emit_pure(
    op_type: type[Op], operands: Sequence[SSAValue], type_: Attribute, **properties: Any
) -> SSAValue:
    """Emit a pure op once, hoisted to the outermost block that its operands allow.

    This is all the common-subexpression elimination and code motion that scalar code needs.
    """
    if not (scope := current()).sealed:
        blocks = [block_of(operand) for operand in operands]
        while not scope.sealed and scope.block not in blocks and scope.parent:
            scope = scope.parent
    # The text of a property tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op_type, element_of(type_), *operands, *map(repr, properties.values()))
    value: SSAValue | None = scope.memo.get(key)
    if value is None:
        value = scope.insert(op_type.of(operands, [type_], **properties)).results[0]
        scope.memo[key] = value
    return value


def fresh_symbol(hint: str = "n", signed: bool = False) -> Poly:
    """A symbol with a name of its own, made from `hint`."""
    taken = current().session.symbol_names
    stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[:24]
    name = stem = stem if stem[:1].isalpha() and stem not in ("true", "false") else f"n{stem}"
    number = len(taken) - len(dims.FUNCTIONS)
    while name in taken:
        name, number = f"{stem}{number}", number + 1
    taken.add(name)
    return dims.symbol(name, signed)


def fresh_relative(symbol: Symbol, covers: Iterable[Atom] = ()) -> Poly:
    """A unique symbol with the same hint as `symbol`, such as `batch.1` for `batch`."""
    taken = current().session.symbol_names
    names = (f"{symbol.hint}.{number}" for number in itertools.count(1))
    taken.add(name := next(name for name in names if name not in taken))
    return Symbol(name, covers=covers).dim
