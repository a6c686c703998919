"""What a schedule is, and how a provider chooses among those that it lists."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from onnxcc.backends.common.accesses import Analysis
from onnxcc.backends.common.bodies import BodyBuilder
from onnxcc.backends.targets.processors import Target
from onnxcc.dialects import loop
from onnxcc.dialects.dims import Dim
from onnxcc.dialects.expansion import Expansion, expanded
from onnxcc.dialects.module import used_symbols
from onnxcc.dialects.schedules import Variant
from onnxcc.dialects.structured import StructuredOp
from onnxcc.lowering.provider import Frame, GridWork, Provider, Unsuitable, Work

SMALL_PARAMETER = 4


class OtherKind(Unsuitable):
    """The op is nothing like those that the schedule is for, so this is no near miss."""


@dataclass(frozen=True)
class Subject:
    """An op to schedule for a target."""

    op: loop.KernelOp
    target: Target
    uses_tf32: bool = False

    @cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.op)

    @cached_property
    def _expansion(self) -> Expansion | None:
        return expanded(self.op) if isinstance(self.op, StructuredOp) else None

    @property
    def nest(self) -> loop.NestOp:
        """The op as a plain nest."""
        nest = self._expansion.nest if self._expansion else self.op
        assert isinstance(nest, loop.NestOp)
        return nest

    @cached_property
    def nest_analysis(self) -> Analysis:
        return Analysis(self.nest) if self._expansion else self.analysis

    def nest_frame(self, frame: Frame) -> Frame:
        return frame.of(self._expansion) if self._expansion else frame

    def builder(self, frame: Frame) -> BodyBuilder:
        return BodyBuilder(frame, self.target, self.analysis)

    def nest_builder(self, frame: Frame) -> BodyBuilder:
        return BodyBuilder(self.nest_frame(frame), self.target, self.nest_analysis)


@dataclass(frozen=True)
class Schedule(ABC):
    """A way to run an op. Its fields, all integers or text, are its parameters in the IR."""

    name: ClassVar[str]
    leads: ClassVar[bool] = False
    """Set if it can only be an op's first variant, and so is no default for what an edit leaves."""
    unproven: ClassVar[bool] = False
    """Marks a GPU's schedule whose instructions have never run on hardware.

    The proposals after it are built too. On a real GPU its kernel checks itself once against the
    first of them that applies, so both must write the same values to the op's buffers.
    """

    @classmethod
    @abstractmethod
    def default(cls, subject: Subject) -> Self:
        """The usual parameters. Raises `Unsuitable` if the schedule can run the op with none."""

    @classmethod
    def proposals(cls, subject: Subject) -> Iterator[tuple[Dim, Self]]:
        """Each a condition on the sizes, and the parameters that are the best choice under it."""
        yield 1, cls.default(subject)

    @abstractmethod
    def check(self, subject: Subject) -> None:
        """Raises `Unsuitable` for parameters that would not give the right answer."""

    @abstractmethod
    def build(self, subject: Subject, frame: Frame) -> Work | GridWork:
        """Build the kernel's body."""

    def neighbours(self, subject: Subject) -> Iterator[Self]:
        """What tuning tries next: each parameter halved or doubled, and a small one off by one."""
        for name, value in vars(self).items():
            if isinstance(value, int):
                steps = (value + 1, value - 1) if value <= SMALL_PARAMETER else ()
                for other in dict.fromkeys((value // 2, value * 2, *steps)):
                    changes: dict[str, Any] = {name: other}
                    yield replace(self, **changes)

    def require(self, parameter: str, allowed: Collection[int | str]) -> None:
        if (value := getattr(self, parameter)) in allowed:
            return
        if isinstance(allowed, range) and len(allowed) > 3:
            multiple = f"a multiple of {allowed.step} " if allowed.step > 1 else ""
            wanted = f"{multiple}from {allowed[0]} to {allowed[-1]}"
        else:
            *others, last = map(repr, allowed)
            wanted = f"{', '.join(others)} or {last}" if others else last
        raise Unsuitable(f"{parameter} must be {wanted}, not {value!r}")

    def as_variant(self) -> Variant:
        return Variant(self.name, tuple(vars(self).items()), unproven=self.unproven)


@dataclass(frozen=True)
class Fallback(Schedule):
    """The schedule that runs any op, with the reason that the others do not."""

    why: str

    ASKED_FOR: ClassVar = "the IR asks for it"

    def as_variant(self) -> Variant:
        why, *steering = vars(self).items()
        return Variant(self.name, (*steering, why))


class SchedulingProvider(Provider):
    """A provider whose schedules are a table."""

    schedules: ClassVar[Sequence[type[Schedule]]]
    """In order of preference."""
    fallback: ClassVar[type[Fallback]]
    NO_NEAR_MISS: ClassVar[str]
    """Why an op gets the fall-back, if it is of no kind that has a schedule."""
    target: Target

    def subject(self, op: loop.KernelOp) -> Subject:
        return Subject(op, self.target)

    def default_schedule(self, op: loop.KernelOp, is_edited: bool) -> list[Variant]:
        subject, variants, reasons = self.subject(op), list[Variant](), list[str]()
        for kind in (kind for kind in self.schedules if not (is_edited and kind.leads)):
            try:
                for condition, schedule in kind.proposals(subject):
                    if condition != 0:
                        variants.append(replace(schedule.as_variant(), condition=condition))
                    if condition == 1 and not schedule.unproven:
                        return variants
            except OtherKind:
                continue
            except Unsuitable as reason:
                reasons.append(str(reason))
        why = reasons[0] if reasons else self.NO_NEAR_MISS
        return variants + [
            replace(replace(schedule, why=why).as_variant(), condition=condition)
            for condition, schedule in self.fallback.proposals(subject)
            if condition != 0
        ]

    def checked(self, op: loop.KernelOp, variant: Variant) -> Variant:
        kind, subject = self._kind(variant), self.subject(op)
        given: dict[str, Any] = dict(variant.parameters)
        known = [field.name for field in fields(kind)]
        for key in (key for key in given if key not in known):
            advice = f"choose from {', '.join(known)}" if known else "it has none"
            raise Unsuitable(f"#{kind.name} has no parameter '{key}': {advice}")
        try:
            default = kind.default(subject)
            for key, value in given.items():
                if type(value) is not type(getattr(default, key)):
                    wanted = "an integer" if isinstance(value, str) else "text in double quotes"
                    raise Unsuitable(f"{key} must be {wanted}, not {value!r}")
            (schedule := replace(default, **given)).check(subject)
        except Unsuitable as reason:
            raise Unsuitable(
                f"#{kind.name} cannot run it on {self.target.name}: {reason}"
            ) from None
        return replace(schedule.as_variant(), condition=variant.condition)

    def candidates(self, op: loop.KernelOp, variant: Variant) -> Iterator[Variant]:
        """Another kind of schedule is tried only for fixed sizes: it may be slow at any others."""
        subject, own = self.subject(op), self._kind(variant)
        for kind in () if used_symbols(op) else self.schedules:
            with suppress(Unsuitable):
                yield from [] if kind is own else [kind.default(subject).as_variant()]
        for each in own(**dict(variant.parameters)).neighbours(subject):
            yield each.as_variant()

    def build_kernel(self, op: loop.KernelOp, variant: Variant, frame: Frame) -> Work | GridWork:
        return self._kind(variant)(**dict(variant.parameters)).build(self.subject(op), frame)

    def _kind(self, variant: Variant) -> type[Schedule]:
        kinds = {kind.name: kind for kind in (*self.schedules, self.fallback)}
        if variant.name not in kinds:
            known = ", ".join(f"#{name}" for name in kinds)
            raise Unsuitable(f"{self.name} has no schedule #{variant.name}: choose from {known}")
        return kinds[variant.name]
