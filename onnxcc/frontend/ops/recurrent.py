"""RNN, GRU and LSTM: one GEMM for the inputs of all steps, and then a loop over the steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxcc.dialects import dims
from onnxcc.dialects.builders import arithmetic, contractions, control, tensors
from onnxcc.dialects.builders.arithmetic import maximum, select, sigmoid, tanh
from onnxcc.dialects.builders.shapes import require
from onnxcc.dialects.builders.tensors import Tensor, entry, narrow, with_shape
from onnxcc.dialects.dims import Dim
from onnxcc.errors import CompileError
from onnxcc.frontend.binding import call_operator
from onnxcc.frontend.ops.activations import elu, softplus, softsign
from onnxcc.frontend.registry import Node, operator
from onnxcc.frontend.values import flag

Map = Callable[[Tensor], Tensor]
Cell = Callable[..., Sequence[Tensor]]
"""Maps a step's projected input and the states to the next states, whose first is the output."""

_IS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: Mapping[str, tuple[Callable[..., Tensor], Sequence[float]]] = {
    # Each with the defaults of its alpha and its beta, as far as it takes them.
    "relu": (lambda x: maximum(x, 0), ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda a, b, x: a * x + b, (1, 0)),
    "leakyrelu": (lambda a, x: select(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: select(x > a, x, 0), (1,)),
    "scaledtanh": (lambda a, b, x: a * tanh(b * x), (1, 1)),
    "hardsigmoid": (lambda a, b, x: arithmetic.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "elu": (lambda a, x: elu(x, alpha=a), (1,)),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Map]:
    """A function that takes an alpha or a beta uses up the next one."""
    supplies = iter(alphas), iter(betas)
    maps: list[Map] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise CompileError(f"there is no activation '{name}'")
        function, defaults = _ACTIVATIONS[name.lower()]
        maps.append(partial(function, *map(next, supplies, defaults)))
    return maps


@dataclass(frozen=True)
class Layer:
    """What the three operators share. A `side` is the number of a direction."""

    x: Tensor
    lengths: Tensor | None
    hidden: Dim
    direction: str
    batch_first: bool
    activations: Sequence[Map]
    clip: float | None

    @property
    def sides(self) -> int:
        return len(_IS_BACKWARDS[self.direction])

    def functions(self, side: int, *defaults: Map) -> Sequence[Map]:
        count = len(defaults)
        if 0 < len(self.activations) < count * self.sides:
            raise CompileError(f"it takes {count} activations for each direction")
        return self.activations[side * count : (side + 1) * count] or defaults

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else arithmetic.clip(x, -self.clip, self.clip)

    def gates(self, x: Tensor, count: int) -> list[Tensor]:
        return [narrow(x, -1, i * self.hidden, self.hidden) for i in range(count)]

    def matrix(self, weights: Tensor, side: int, gates: int, k: Dim) -> Tensor:
        """One direction's weights, with a column for each unit of each gate."""
        stacked = with_shape(weights.widen(), [self.sides, gates * self.hidden, k])
        return tensors.transpose(entry(stacked, side), [1, 0])

    def biases(self, b: Tensor | None, side: int, gates: int) -> tuple[Tensor, Tensor]:
        """The biases of the input and of the state."""
        width = gates * self.hidden
        b = tensors.full([self.sides, 2 * width], 0, self.x.dtype) if b is None else b
        both = entry(with_shape(b.widen(), [self.sides, 2 * width]), side)
        return narrow(both, 0, 0, width), narrow(both, 0, width, width)

    def run(
        self,
        initial: Sequence[Tensor | None],
        prepare: Callable[[int, Tensor], tuple[Tensor, Cell]],
    ) -> list[Tensor]:
        """All steps' outputs, then each last state. `prepare(side, x)` projects x for its cell."""
        x = self._time_first(self.x)
        shape = (self.sides, x.shape[1], self.hidden)
        states = [
            tensors.full(shape, 0, x.dtype) if s is None else with_shape(self._time_first(s), shape)
            for s in initial
        ]
        lengths = self._checked_lengths(*x.shape[:2])
        results = [
            _sweep(*prepare(side, x), [entry(s, side) for s in states], lengths, is_backwards)
            for side, is_backwards in enumerate(_IS_BACKWARDS[self.direction])
        ]
        # Each result has its direction just before its batch.
        stacked = [
            tensors.concat([tensors.unsqueeze(y, y.rank - 2) for y in ys], ys[0].rank - 2)
            for ys in zip(*results, strict=True)
        ]
        outputs = [tensors.move_axis(y, -2, 0) for y in stacked] if self.batch_first else stacked
        return [y.cast(self.x.dtype) for y in outputs]

    def _time_first(self, x: Tensor) -> Tensor:
        return (tensors.transpose(x, [1, 0, 2]) if self.batch_first else x).widen()

    def _checked_lengths(self, steps: Dim, batch: Dim) -> Tensor | None:
        if self.lengths is None:
            return None
        lengths = with_shape(self.lengths, [batch])
        is_wrong = tensors.reduce("max", (lengths < 0) | (lengths > steps), [0])
        message = "a sequence's length is not between 0 and {}"
        require(dims.eq(tensors.bind(is_wrong), 0), message, steps)
        return tensors.unsqueeze(lengths, 1)


def _sweep(
    inputs: Tensor, cell: Cell, initial: Sequence[Tensor], lengths: Tensor | None, backwards: bool
) -> list[Tensor]:
    """Run one direction. Beyond its length, a sequence keeps its states and gives zeros."""
    steps = inputs.shape[0]

    def step(i: Dim, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor], list[Tensor]]:
        time = steps - 1 - i if backwards else i
        following = cell(entry(inputs, time), *states)
        if lengths is None:
            return flag(True), following, [following[0]]
        is_running = lengths > time
        kept = [select(is_running, new, old) for new, old in zip(following, states, strict=True)]
        return flag(True), kept, [select(is_running, following[0], 0)]

    last, [collected] = control.loop(steps, flag(True), initial, step)
    outputs = tensors.reshape(collected, [steps, *initial[0].shape])
    # The standard is silent on an empty sequence. In ONNX Runtime its last states are zero.
    has_run = (tensors.sizes([steps], ()) if lengths is None else lengths) > 0
    return [
        narrow(outputs, 0, steps - 1, steps, -1) if backwards else outputs,
        *(select(has_run, state, 0) for state in last),
    ]


def make_layer(
    x: Tensor,
    r: Tensor,
    sequence_lens: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
) -> Layer:
    """Build a `Layer` from the attributes that the three operators share."""
    if direction not in _IS_BACKWARDS:
        raise CompileError(f"there is no direction '{direction}'")
    if x.rank != 3 or not x.dtype.is_float:
        raise CompileError(f"X must be floats of rank 3, not {x.dtype}{list(x.shape)}")
    hidden = r.shape[-1] if hidden_size is None else hidden_size
    maps = _activations(activations, activation_alpha, activation_beta)
    return Layer(x, sequence_lens, hidden, direction, layout, maps, clip)


@operator("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> Sequence[Tensor]:
    layer: Layer = call_operator(make_layer, node, [x, r, sequence_lens], attributes)

    def prepare(side: int, x: Tensor) -> tuple[Tensor, Cell]:
        [f], recurrence = layer.functions(side, tanh), layer.matrix(r, side, 1, layer.hidden)
        input_bias, state_bias = layer.biases(b, side, 1)

        def cell(given: Tensor, h: Tensor) -> list[Tensor]:
            return [f(layer.clipped(contractions.matmul(h, recurrence) + given))]

        projected = contractions.matmul(x, layer.matrix(w, side, 1, x.shape[2]))
        return projected + (input_bias + state_bias), cell

    return layer.run([initial_h], prepare)


@operator("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: bool = False,
    node: Node,
    **attributes: Any,
) -> Sequence[Tensor]:
    layer: Layer = call_operator(make_layer, node, [x, r, sequence_lens], attributes)

    def prepare(side: int, x: Tensor) -> tuple[Tensor, Cell]:
        f, g = layer.functions(side, sigmoid, tanh)
        recurrence = layer.matrix(r, side, 3, layer.hidden)
        input_bias, state_bias = layer.biases(b, side, 3)

        def recur(h: Tensor, first: int, count: int) -> list[Tensor]:
            start, width = first * layer.hidden, count * layer.hidden
            projected = contractions.matmul(h, narrow(recurrence, 1, start, width))
            return layer.gates(projected + narrow(state_bias, 0, start, width), count)

        def cell(given: Tensor, h: Tensor) -> list[Tensor]:
            fed, held = layer.gates(given, 3), recur(h, 0, 3 if linear_before_reset else 2)
            update, reset = (f(layer.clipped(fed[i] + held[i])) for i in range(2))
            memory = reset * held[2] if linear_before_reset else recur(reset * h, 2, 1)[0]
            return [(1 - update) * g(layer.clipped(fed[2] + memory)) + update * h]

        return contractions.matmul(x, layer.matrix(w, side, 3, x.shape[2])) + input_bias, cell

    return layer.run([initial_h], prepare)


def run_lstm(
    layer: Layer,
    projections: Callable[[int], Sequence[Map]],
    b: Tensor | None,
    initial: Sequence[Tensor | None],
    p: Tensor | None,
    input_forget: bool,
) -> Sequence[Tensor]:
    """Run an LSTM. `projections(side)` gives the matmuls by the input's and the state's weights."""

    def prepare(side: int, x: Tensor) -> tuple[Tensor, Cell]:
        f, g, squash = layer.functions(side, sigmoid, tanh, tanh)
        project, recur = projections(side)
        input_bias, state_bias = layer.biases(b, side, 4)
        peepholes = []
        if p is not None:
            stacked = with_shape(p.widen(), [layer.sides, 3 * layer.hidden])
            peepholes = layer.gates(entry(stacked, side), 3)

        def cell(given: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            sums = layer.gates(recur(h) + given, 4)  # input, output, forget, candidate

            def gate(i: int, seen: Tensor) -> Tensor:
                return f(layer.clipped(sums[i] + peepholes[i] * seen if peepholes else sums[i]))

            admitted = gate(0, c)
            kept = 1 - admitted if input_forget else gate(2, c)
            c = kept * c + admitted * g(layer.clipped(sums[3]))
            return [gate(1, c) * squash(c), c]

        return project(x) + (input_bias + state_bias), cell

    return layer.run(initial, prepare)


@operator("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: bool = False,
    node: Node,
    **attributes: Any,
) -> Sequence[Tensor]:
    layer: Layer = call_operator(make_layer, node, [x, r, sequence_lens], attributes)

    def projections(side: int) -> list[Map]:
        matrices = layer.matrix(w, side, 4, x.shape[2]), layer.matrix(r, side, 4, layer.hidden)
        return [partial(contractions.matmul, b=matrix) for matrix in matrices]

    return run_lstm(layer, projections, b, [initial_h, initial_c], p, input_forget)
