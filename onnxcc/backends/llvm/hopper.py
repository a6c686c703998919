"""Writes the ops of sm_90a as inline PTX, since LLVM has no intrinsic for `wgmma`."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation

from onnxcc.backends.llvm.functions import ADDRESS, I64
from onnxcc.backends.llvm.instructions import Value, type_name
from onnxcc.backends.llvm.nvptx import F32, GLOBAL, I32, MOST_FAILURE_VALUES, SHARED, GridWriter
from onnxcc.backends.targets.matrix_instructions import GPU_INSTRUCTIONS
from onnxcc.dialects import hopper
from onnxcc.dialects.dtypes import DType
from onnxcc.dialects.hopper import PIECE

_CONSTRAINTS = {I32: "r", F32: "f", I64: "l", ADDRESS: "l"}
_FENCES = {
    "proxy": "fence.proxy.async.shared::cta;",
    "mbarrier_init": "fence.mbarrier_init.release.cluster;",
    "wgmma": "wgmma.fence.sync.aligned;",
}

TIMEOUT_NANOSECONDS = 10 * 10**9
_USUAL_NANOSECONDS = 20_000
_TIMED_OUT = f"[$2+{(1 + MOST_FAILURE_VALUES) * I64.bytes}]"
_BOUNDED_WAIT = f"""{{
  .reg .pred p;
  .reg .u64 start, elapsed, flag;
  mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;
  @p bra DONE;
  mov.u64 start, %globaltimer;
AGAIN:
  mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;
  @p bra DONE;
  mov.u64 elapsed, %globaltimer;
  sub.u64 elapsed, elapsed, start;
  setp.lt.s64 p, elapsed, {_USUAL_NANOSECONDS};
  @p bra AGAIN;
  ld.volatile.global.u64 flag, {_TIMED_OUT};
  setp.eq.u64 p, flag, 0;
  setp.lt.and.s64 p, elapsed, {TIMEOUT_NANOSECONDS}, p;
  @p bra AGAIN;
  st.volatile.global.u64 {_TIMED_OUT}, 1;
DONE:
}}"""
"""A thread that gives up sets a flag in the failure record, and goes on as if the phase had ended.

So it still meets the other threads at their barriers, and ptxas sees no exit among the `wgmma`.
A trap would end the process's use of the GPU. Once the flag is set, every wait gives up early.
"""


class HopperWriter(GridWriter):
    def assembly(
        self, text: str, arguments: Sequence[Value], gives: Sequence[DType] = (), tied: int = 0
    ) -> list[Value]:
        """Results are numbered first. The last `tied` arguments are their initial values."""
        inputs = [_CONSTRAINTS[each.dtype] for each in arguments[: len(arguments) - tied]]
        constraints = [*(f"={_CONSTRAINTS[each]}" for each in gives), *inputs, *range(tied)]
        listed = ",".join(map(str, [*constraints, "~{memory}"]))
        result = f"{{ {', '.join(map(type_name, gives))} }}" if gives else "void"
        code, values = text.replace("\n", r"\0A\09"), ", ".join(map(str, arguments))
        call = f'call {result} asm sideeffect "{code}", "{listed}"({values}) convergent'
        if not gives:
            self.do(call)
            return []
        whole = self.define(call, gives[0])
        return [
            self.define(f"extractvalue {result} {whole.text}, {i}", dtype)
            for i, dtype in enumerate(gives)
        ]

    def instruction(self, name: str, text: str, *arguments: Value) -> None:
        """An instruction without results. `name` is that of the simulator's function."""
        self.assembly(text, arguments)

    def shared_address(self, pointer: Value) -> Value:
        return self.convert("ptrtoint", self.within(SHARED, pointer), I32)

    def value(self, op: Operation, inputs: list[Value], dtype: DType, lanes: int) -> Value:
        match op:
            case hopper.SharedAddressOp():
                return self.shared_address(inputs[0])
            case hopper.RegistersOp():
                return self.new_registers(op.pieces.data * PIECE * I32.bytes)
            case hopper.ReadRegistersOp():
                first = op.piece.data * PIECE
                words = self.pinned(inputs[0], self.get_words(inputs[0], dtype, first, PIECE))
                self.set_words(inputs[0], first, words)
                return self.vector(list(words), PIECE)
        return super().value(op, inputs, dtype, lanes)

    def effect(self, op: Operation, inputs: list[Value]) -> None:
        match op:
            case hopper.MbarrierInitOp():
                self.mbarrier("init", "mbarrier.init.shared::cta.b64 [$0], $1;", *inputs)
            case hopper.MbarrierArriveOp() if len(inputs) == 1:
                self.mbarrier("arrive", "mbarrier.arrive.shared::cta.b64 _, [$0];", *inputs)
            case hopper.MbarrierArriveOp():
                text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
                self.mbarrier("expect", text, *inputs)
            case hopper.MbarrierWaitOp():
                self.mbarrier("wait", _BOUNDED_WAIT, *inputs[:2], self.within(GLOBAL, inputs[2]))
            case hopper.CopyTensorOp():
                target, barrier = map(self.shared_address, (inputs[0], inputs[2]))
                self.copy_tensor(target, inputs[1], barrier, *inputs[3:])
            case hopper.FenceOp():
                self.instruction(f"fence.{op.kind.data}", _FENCES[op.kind.data])
            case hopper.WriteRegistersOp():
                words = self.pinned(inputs[0], self.registers(inputs[1]))
                self.set_words(inputs[0], op.piece.data * PIECE, words)
            case hopper.WgmmaOp():
                self.wgmma(op, *inputs)
            case hopper.WgmmaCommitOp():
                self.instruction("wgmma.commit", "wgmma.commit_group.sync.aligned;")
            case hopper.WgmmaWaitOp():
                text = f"wgmma.wait_group.sync.aligned {op.pending.data};"
                self.instruction("wgmma.wait", text, Value.of(op.pending.data, I32))
            case hopper.SetRegistersOp():
                name, count = f"setmaxnreg.{op.kind.data}", op.count.data
                self.instruction(name, f"{name}.sync.aligned.u32 {count};", Value.of(count, I32))
            case hopper.GridDependencyOp() if not self.target.has_dependent_launch:
                pass  # an older image of the same kernel never starts early
            case hopper.GridDependencyOp():
                name = f"griddepcontrol.{op.kind.data}"
                self.instruction(name, f"{name};")
            case _:
                super().effect(op, inputs)

    def mbarrier(self, name: str, text: str, barrier: Value, *arguments: Value) -> None:
        self.instruction(f"mbarrier.{name}", text, self.shared_address(barrier), *arguments)

    def copy_tensor(self, target: Value, map_: Value, barrier: Value, *coordinates: Value) -> None:
        name = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global"
        operands = f"[$0], [$1, {_vector(3, len(coordinates))}], [$2]"
        text = f"{name}.mbarrier::complete_tx::bytes {operands};"
        self.assembly(text, [target, map_, barrier, *coordinates])

    # Registers

    def new_registers(self, size: int) -> Value:
        """They lie on the stack, until LLVM makes an SSA value of each word."""
        return self.stack(size)

    def word(self, registers: Value, number: int) -> Value:
        return self.offset(registers, Value.of(number, I64), I32.bytes)

    def get_words(self, registers: Value, dtype: DType, first: int, count: int) -> list[Value]:
        places = (self.word(registers, first + i) for i in range(count))
        return [self.define(f"load {type_name(dtype)}, {place}", dtype) for place in places]

    def set_words(self, registers: Value, first: int, words: Sequence[Value]) -> None:
        for number, word in enumerate(words, first):
            self.do(f"store {word}, {self.word(registers, number)}")

    def pinned(self, registers: Value, words: Sequence[Value]) -> Sequence[Value]:
        """Pass words through empty assembly, which LLVM cannot move past a fence or a wait."""
        return self.assembly("", words, [word.dtype for word in words], tied=len(words))

    def wgmma(self, op: hopper.WgmmaOp, sums: Value, lhs: Value, rhs: Value, adds: Value) -> None:
        kind, count = op.kind.data, op.n.data // 2
        row, is_in_registers = GPU_INSTRUCTIONS[f"wgmma.{kind}"], lhs.dtype is ADDRESS
        left = self.get_words(lhs, I32, 0, PIECE) if is_in_registers else [lhs]
        operands = [
            _vector(0, count),
            _vector(count + 2, PIECE) if is_in_registers else f"${count + 2}",
            f"${count + 1}",
            "p",
        ]
        if row.accumulator is F32:
            operands += ["1", "1"]  # neither operand is negated
        if kind in op.TRANSPOSABLE:
            operands += [] if is_in_registers else [str(op.transposes_left.data)]
            operands += [str(op.transposes_right.data)]
        form = f"m64n{op.n.data}k{row.k}.{'f32' if row.accumulator is F32 else 's32'}.{kind}.{kind}"
        product = f"wgmma.mma_async.sync.aligned.{form} {', '.join(operands)};"
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${count}, 0; {product} }}"
        old = [] if adds.constant == 0 else self.get_words(sums, row.accumulator, 0, count)
        new = self.assembly(text, [adds, rhs, *left, *old], [row.accumulator] * count, len(old))
        self.set_words(sums, 0, new)


def _vector(first: int, count: int) -> str:
    """Consecutive operands of inline assembly, as one of PTX's vectors."""
    return f"{{{', '.join(f'${number}' for number in range(first, first + count))}}}"
