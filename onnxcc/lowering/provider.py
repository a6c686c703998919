"""What lowering asks of an execution provider."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from onnxcc.dialects import graph, loop, program
from onnxcc.dialects.attributes import PointerType
from onnxcc.dialects.builders.kernels import Unit
from onnxcc.dialects.builders.scalars import Scalar
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.expansion import Expansion
from onnxcc.dialects.module import tensor_blocks
from onnxcc.dialects.passes import Level, Pass
from onnxcc.dialects.schedules import Variant
from onnxcc.lowering.tensor_maps import TensorMap

FIXED_PARAMETERS = 4
"""The context, the scratch and the range of items come before a kernel's buffers."""


@dataclass(frozen=True)
class Frame:
    """The parameters of the kernel function that a schedule fills in."""

    unit: Unit
    context: Scalar
    scratch: Scalar
    first_item: Dim
    end_item: Dim
    buffers: Mapping[SSAValue, Scalar]
    messages: Mapping[Operation, Scalar]
    """The text of each `scalar.check`. It names a node, so equal kernels are passed their own."""
    tensor_maps: dict[tuple[int, TensorMap], Scalar] = field(default_factory=dict)
    """The parameters that `tensor_map` has added, by their buffer's number and their view."""

    def tensor_map(self, buffer: SSAValue, view: TensorMap) -> Scalar:
        """The address of a tensor map of one of the op's buffers, which the kernel is passed.

        The schedule must be `unproven`, so that a variant follows for sizes that TMA cannot take.
        """
        function = self.context.value.owner
        assert isinstance(function, Block)
        number = function.args.index(self.buffers[buffer].value) - FIXED_PARAMETERS
        if (number, view) not in self.tensor_maps:
            parameter = function.insert_arg(PointerType(), len(function.args))
            self.tensor_maps[number, view] = Scalar(parameter)
        return self.tensor_maps[number, view]

    def of(self, expansion: Expansion) -> Frame:
        """These parameters, for the nest that a structured op expands into."""
        buffers = {stand_in: self.buffers[value] for value, stand_in in expansion.buffers.items()}
        messages = {copy: self.messages[check] for copy, check in expansion.checks.items()}
        return replace(self, buffers=buffers, messages=messages)


@dataclass(frozen=True)
class Work:
    """How to launch a kernel, in terms of the model's symbols. See `kernel.LaunchOp`."""

    items: Dim
    grain: Dim
    scratch_bytes: Dim


@dataclass(frozen=True)
class GridWork:
    """How to launch a kernel on a GPU. See `grid.LaunchGridOp`."""

    items: Dim
    threads: int
    shared_bytes: Dim
    scratch_bytes: Dim
    tensor_maps: tuple[tuple[int, TensorMap], ...] = ()
    """What the kernel has asked its `Frame` for. A schedule leaves this empty."""
    is_persistent: bool = False
    """Whether the run's device gets at most one block for each of its processors."""


class Image(Protocol):
    """A kind of GPU that a library holds code for. `Target` explains the members."""

    @property
    def name(self) -> str: ...
    @property
    def capability(self) -> int: ...
    @property
    def is_exact(self) -> bool: ...
    @property
    def shared_bytes(self) -> int: ...
    @property
    def has_dependent_launch(self) -> bool: ...


class Unsuitable(Exception):
    """Says why a schedule cannot run an op."""


HOST = "cpu"


class Provider(ABC):
    name: str
    """As in the IR and on the command line."""
    device: ClassVar[str] = HOST
    """Whose memory holds the values that its kernels read and write."""
    computes_attention_operands: ClassVar[bool] = True
    """Whether ops may be fused into attention's queries, keys and values, or must be stored."""
    splits_axes: ClassVar[bool] = False
    """Whether an elementwise nest gets a loop for each factor of an axis that it would divide."""
    inlines_concats: ClassVar[bool] = False
    """Whether a branch in the kernel that reads a concat costs less than a launch of its own."""
    suppresses_in_tiles: ClassVar[bool] = False
    """Whether non-maximum suppression sorts the boxes, so that threads can try many at once."""
    takes_any_island: bool = False
    """Whether it takes ops even where their work does not pay for the copies."""
    has_int16x2: bool = False
    """Whether it multiplies pairs of int16 faster than floats."""
    suffix: str = ""
    """What ends the names of its kernels, if it makes an ISA variant of another's."""
    images: Sequence[Image] = ()
    """A GPU's ISA variants, in the order of their numbers."""
    shares_with: Provider | None = None
    """The baseline, if this ISA variant runs its kernel wherever both have the same schedule."""
    identity: str | None = None
    """All of it that decides a kernel's code, if its kernels may be cached one by one."""

    @abstractmethod
    def refusal(self, op: graph.TensorOp) -> str | None:
        """Why it does not take the op, or None if it does."""

    def takes(self, op: graph.TensorOp) -> bool:
        return self.refusal(op) is None

    def prefers_floats(self, op: graph.ContractionOp) -> bool:
        """Whether it runs this product of floats faster than it would run one of 8-bit integers."""
        return False

    @abstractmethod
    def passes(self, tidy: Sequence[Pass]) -> Sequence[Pass]:
        """The provider's own rewrites, such as packing weights, made with `own_pass`.

        It may put the `tidy` passes between them, which merge what is equal and fold constants.
        """

    def own_pass(self, name: str, level: Level, rewrite: Callable[[Operation], object]) -> Pass:
        """A pass that applies `rewrite` to each of this provider's partitions."""

        def run(module: ModuleOp) -> None:
            for op in [block.parent_op() for block in tensor_blocks(module)]:
                if isinstance(op, program.PartitionOp) and op.provider.data == self.name:
                    rewrite(op)

        return Pass(name, level, run)

    @property
    def isa(self) -> str | None:
        """The ISA variant that it makes, or None for the baseline."""
        return self.suffix[1:] or None

    def versions(self, op: loop.KernelOp) -> dict[int, Provider]:
        """Who schedules `op`, by the number of the ISA variant. The baseline is 0."""
        return {0: self}

    @abstractmethod
    def default_schedule(self, op: loop.KernelOp, is_edited: bool) -> Sequence[Variant]:
        """The best variants for `op`. The last is final. If `is_edited`, others may come first."""

    @abstractmethod
    def checked(self, op: loop.KernelOp, variant: Variant) -> Variant:
        """`variant` with all its parameters. Raises `Unsuitable` if it cannot run `op`."""

    def candidates(self, op: loop.KernelOp, variant: Variant) -> Iterable[Variant]:
        """What tuning should try in place of `variant`. `checked` may still refuse some."""
        return ()

    def check_together(self, op: loop.KernelOp, variants: Sequence[Variant]) -> None:  # noqa: B027
        """Raises `Unsuitable` if `prepare` could not serve all the variants at once."""

    def prepare(self, op: loop.KernelOp) -> None:  # noqa: B027 (most providers add nothing)
        """Add the buffers and the further kernels that the schedule of `op` needs."""

    @abstractmethod
    def build_kernel(self, op: loop.KernelOp, variant: Variant, frame: Frame) -> Work | GridWork:
        """Carry out one variant of the op's schedule."""
