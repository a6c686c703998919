"""The values of constants.

A model's parameters are *traced*. An op on one is recorded and not computed, until the library is
written. A question about the values is recorded with its answer, as a *guard*. So the same code
serves any other parameters for which the guards hold.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from onnxcc.dialects.dtypes import Array
from onnxcc.errors import CompileError, RunError

T = TypeVar("T")
SMALL = 64
"""A guard may state all the values of an array of up to this many elements."""
DEEPEST = 32
"""A longer chain of steps is computed at once, which bounds the recursion."""
RECENT_VALUES = 4
FINGERPRINT_ELEMENTS = 256


class Weights:
    """An array held by identity, so that the IR never copies, hashes or prints a large one."""

    def __init__(self, array: Array | None) -> None:
        """None stands for values that were elided when the IR was printed."""
        self._array, self.is_elided = array, array is None
        self.shape: tuple[int, ...] = () if array is None else array.shape
        self.dtype = np.dtype(np.uint8) if array is None else array.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def identity(self) -> Hashable:
        """Equal only for weights with equal values. It adds no guard."""
        return self if self._array is None else Bits(self._array)

    @property
    def array(self) -> Array:
        """The values, for a decision that may depend on every one of them. Prefer `ask`."""
        return self.compute()

    def compute(self) -> Array:
        """The values, for a use that decides nothing of the code."""
        if self._array is None:
            raise CompileError("the values of a constant were elided when this IR was printed")
        return self._array

    def ask(self, question: Callable[..., T], *arguments: Hashable) -> T:
        """`question(values, *arguments)`. The function must be one that pickle can name."""
        return question(self.compute(), *arguments)

    def all(self, question: Callable[..., bool], *arguments: Hashable) -> bool:
        """As `ask`, for a question whether all elements have a property that zero has."""
        return self.ask(question, *arguments)


class Bits:
    """An array as a key. Only a sample is hashed, so most weights are never read in full."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __hash__(self) -> int:
        step = self.array.size // FINGERPRINT_ELEMENTS | 1  # an even step may stay in one column
        return hash(self.array.flat[::step].tobytes())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Bits):
            return NotImplemented
        a, b = self.array, other.array
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        return a is b or np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


class Trace:
    """All that one compilation does with a model's parameters."""

    def __init__(self, parameters: Sequence[Array]) -> None:
        self.parameters = parameters
        self.guards: dict[tuple[Traced, Callable[..., Any], tuple[Hashable, ...]], object] = {}
        self.is_general = True
        """False once the code depends on a large array in a way that no guard states."""
        self.steps: dict[Hashable, Callable[..., Array]] = {}
        """The step of each op, by its structure, so that equal ops have one."""
        self._made: dict[Hashable, Traced] = {}
        self._recent: dict[Traced, Array] = {}
        self._lock = threading.RLock()

    def parameter(self, number: int) -> Traced:
        if number not in self._made:
            array = self.parameters[number]
            self._made[number] = Traced(self, number, (), array.dtype, array.shape)
        return self._made[number]

    def release(self) -> None:
        """Free the arrays now, rather than when the garbage collector frees the IR."""
        self.parameters, self._made, self._recent = (), {}, {}

    def satisfies(self, guards: dict[Any, object]) -> bool:
        try:
            return all(x.ask(f, *rest) == answer for (x, f, rest), answer in guards.items())
        except RunError:
            return False


class Traced(Weights):
    """A parameter, given by its number, or the result of a step on `inputs`."""

    def __init__(
        self,
        trace: Trace,
        step: int | Callable[..., Array],
        inputs: Sequence[Weights],
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        rearranges: bool = False,
        is_costly: bool = False,
    ) -> None:
        self.trace, self.step, self.inputs, self.rearranges = trace, step, inputs, rearranges
        self.dtype, self.shape, self.is_elided, self.is_costly = dtype, shape, False, is_costly
        self.depth: int = max((x.depth + 1 for x in inputs if isinstance(x, Traced)), default=0)

    @property
    def identity(self) -> Hashable:
        return self

    @property
    def array(self) -> Array:
        if self.size <= SMALL:
            self.ask(_bits)
        else:
            self.trace.is_general = False
        return self._remembered()

    def compute(self) -> Array:
        return self._compute(dict(self.trace._recent))

    def _compute(self, known: dict[Traced, Array]) -> Array:
        if isinstance(self.step, int):
            return np.require(self.trace.parameters[self.step], requirements="A")  # aligned
        if self not in known:
            known[self] = self._shared(known) if self.is_costly else self._run(known)
        return known[self]

    def _run(self, known: dict[Traced, Array]) -> Array:
        assert callable(self.step)
        inputs = [x._compute(known) if isinstance(x, Traced) else x.array for x in self.inputs]
        return self.step(*inputs)

    def _shared(self, known: dict[Traced, Array]) -> Array:
        """Threads that write a library wait for each other's result, and do not repeat it."""
        with self.trace._lock:
            values = self.trace._recent.get(self)
            return self._remember(self._run(known)) if values is None else values

    def _remembered(self) -> Array:
        return self._remember(self.compute())

    def _remember(self, values: Array) -> Array:
        recent = self.trace._recent
        recent[self] = values
        if len(recent) > RECENT_VALUES:
            del recent[next(iter(recent))]
        return values

    def ask(self, question: Callable[..., T], *arguments: Hashable) -> T:
        if (key := (self, question, arguments)) not in self.trace.guards:
            self.trace.guards[key] = question(self._remembered(), *arguments)
        answer: Any = self.trace.guards[key]
        return answer  # type: ignore[no-any-return]

    def all(self, question: Callable[..., bool], *arguments: Hashable) -> bool:
        if self.rearranges:
            return all(each.all(question, *arguments) for each in self.inputs)
        return self.ask(question, *arguments)


def _bits(array: Array) -> bytes:
    return array.tobytes()


def trace_of(inputs: Sequence[Weights]) -> Trace | None:
    return next((each.trace for each in inputs if isinstance(each, Traced)), None)


def derive(
    step: Callable[..., Array],
    inputs: Sequence[Weights],
    dtype: np.dtype[Any],
    shape: Sequence[int],
    rearranges: bool = False,
    is_costly: bool = False,
) -> Weights:
    """`step(*inputs)`, which is hashable and can be pickled. Equal calls give one object.

    A step `rearranges` if its result has all the elements of its inputs, and besides only zeros.
    If it `is_costly`, the result is kept a while, for the several steps that read it.
    """
    if (trace := trace_of(inputs)) is None:
        return Weights(step(*(each.array for each in inputs)))
    result = Traced(trace, step, tuple(inputs), dtype, tuple(shape), rearranges, is_costly)
    if result.depth > DEEPEST:
        return Weights(result.array)
    return trace._made.setdefault((step, *(each.identity for each in inputs)), result)
