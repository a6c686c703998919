"""Compiled libraries in Ray's object store: one for each kind of CPU that asks."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray

from onnxcc.backends.targets.processors import find_target
from onnxcc.cache.workspaces import with_temporary_file
from onnxcc.errors import Error, InputError
from onnxcc.options import Options
from onnxcc.runtime.model import Model, load_with

if TYPE_CHECKING:
    from onnxcc.distributed.recipes import Recipe


class Cpu(NamedTuple):
    """A kind of CPU: its instruction set, and the processor that code is scheduled for."""

    target: str
    tuning: str

    @staticmethod
    def here() -> Cpu:
        target = find_target()
        return Cpu(target.name, target.tuning)


@dataclass(frozen=True)
class Library:
    image: NDArray[np.uint8]
    """The library's bytes, as an array, which Ray shares among a node's processes uncopied."""
    weight_bytes: int

    def load(self, threads: int) -> Model:
        return load_with(self.image.data, Options(), threads)


def build(recipe: Recipe, cpu: Cpu) -> Library:
    name = f"model{find_target(cpu.target).platform.suffix}"
    return with_temporary_file(name, lambda path: recipe.compile(cpu, path), in_memory=True)


# It reserves no CPU, since the workers that wait for it may hold them all. Its process ends
# with it, so that no actor inherits the compiler's memory.
_build_somewhere = ray.remote(num_cpus=0, max_calls=1)(build)


@dataclass(frozen=True)
class Stored:
    """A wrapped reference into Ray's store. Ray would fetch a bare one for any call that got it."""

    reference: Any

    def get(self) -> Any:
        return fetch(self.reference)


class Shelf:
    """The libraries made so far. Ray builds one again if the node that holds it is lost."""

    def __init__(self) -> None:
        self.libraries: dict[tuple[Stored, Cpu], Stored] = {}

    def library(self, recipe: Stored, cpu: Cpu) -> Stored:
        if (recipe, cpu) not in self.libraries:
            self.libraries[recipe, cpu] = Stored(_build_somewhere.remote(recipe.reference, cpu))
        return self.libraries[recipe, cpu]


_ShelfActor: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Shelf)


class SharedModel:
    """A model that any worker can load, for whatever CPU it has."""

    def __init__(self, recipe: Recipe) -> None:
        self.shelf, self.recipe = _ShelfActor.remote(), Stored(ray.put(recipe))

    def load(self, threads: int) -> Model:
        try:
            return self._library().load(threads)
        except ray.exceptions.OwnerDiedError:  # the shelf was killed, and starts again empty
            return self._library().load(threads)

    def _library(self) -> Library:
        library: Library = fetch(self.shelf.library.remote(self.recipe, Cpu.here())).get()
        return library


def fetch(references: Any) -> Any:
    """As `ray.get`, but onnxcc's errors arrive as they were raised."""
    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, Error):
            raise error.cause from None
        raise


def require_count(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)
