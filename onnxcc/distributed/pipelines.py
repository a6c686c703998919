"""One large model, cut into stages that run in Ray's actors."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import ray
from ray.exceptions import RayError

from onnxcc.distributed import clusters
from onnxcc.distributed.cutting import cut
from onnxcc.distributed.libraries import Cpu, Stored, build, require_count
from onnxcc.distributed.recipes import optimized
from onnxcc.distributed.stages import Message, Stage
from onnxcc.distributed.workers import ATTEMPTS, Workers
from onnxcc.errors import Error, RunError
from onnxcc.frontend.reader import ModelSource
from onnxcc.runtime.feeds import accept_all
from onnxcc.runtime.library import Port

BATCHES_PER_STAGE = 2
"""Batches in flight for each stage: one at work, and one on its way."""


@dataclass
class _Job:
    inputs: list[Any]
    """For each stage, its share of the feeds. They stay in Ray's store until the job is done."""
    results: list[Any]


class Pipeline:
    """A model, given as for `onnxcc.compile`, in `stages` actors that each hold a part of it.

    `threads` are for each stage: by default, the stages on a node share its CPUs. `shapes` and
    `bind` are as for `onnxcc.compile`. Any number of threads may use a pipeline at once.
    """

    def __init__(
        self,
        model: ModelSource,
        stages: int = 2,
        *,
        threads: int = 0,
        shapes: Mapping[str, int | Sequence[int | None]] | None = None,
        bind: Mapping[str, Any] | None = None,
    ) -> None:
        stages, threads = require_count("stages", stages, 1), require_count("threads", threads, 0)
        pieces = cut(optimized(model, shapes, bind), stages)
        self._entrance = build(pieces.recipes[0], Cpu.here()).load(threads=1)
        self._wirings, self._output_names = pieces.wirings, pieces.outputs
        clusters.connect()
        recipes = [Stored(ray.put(recipe)) for recipe in pieces.recipes[1:]]
        self._workers = Workers(recipes, pieces.wirings[1:], threads)
        self._workers.working()

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._entrance.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(self._workers.ports[name] for name in self._output_names)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages, each with a `node_id`, a `process_id` and `weight_bytes`."""
        return tuple(stage for _, stage in sorted(self._workers.stages.items()))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, as from `Model.run`."""
        if isinstance(answer := self._finish(self._start(feeds)), Error):
            raise answer
        return answer

    def map(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any] | Error]:
        """For each batch in order, its outputs, or else the error that `run` would raise.

        It reads ahead by two batches for each stage, and no further.
        """
        self._workers.require_open()
        return self._answers(iter(batches))

    def close(self) -> None:
        """End the actors. Outputs stay valid, and the cluster goes on."""
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answers(self, batches: Iterator[Mapping[str, Any]]) -> Iterator[dict[str, Any] | Error]:
        jobs: deque[_Job | Error] = deque()
        window, failure = BATCHES_PER_STAGE * len(self.stages), None
        while True:
            try:
                feeds = next(batches)
            except StopIteration:
                break
            except Exception as error:  # the batches before it are still owed their answers
                failure = error
                break
            jobs.append(self._start(feeds))
            if len(jobs) == window:
                yield self._finish(jobs.popleft())
        while jobs:
            yield self._finish(jobs.popleft())
        if failure is not None:
            raise failure

    def _start(self, feeds: Mapping[str, Any]) -> _Job | Error:
        self._workers.require_open()
        try:
            values = accept_all(self.inputs, feeds, borrow=lambda value: value)
        except Error as error:
            return error
        accepted = {port.name: value for port, value in zip(self.inputs, values, strict=True)}
        entrance, *wirings = self._wirings
        inputs = []
        for wiring, sent in zip(wirings, entrance.run(self._entrance, accepted), strict=False):
            if isinstance(sent, Error):
                return sent
            inputs.append(ray.put({**sent, **{name: accepted[name] for name in wiring.feeds}}))
        return _Job(inputs, self._submit(inputs))

    def _submit(self, inputs: Sequence[Any]) -> list[Any]:
        """Queue a batch. Each stage waits for all earlier ones, whose checks guard its accesses."""
        sent: list[Sequence[Any]] = []
        for index, actor in enumerate(self._workers.working()):
            call = actor.run.options(num_returns=len(inputs) + 1)
            sent.append(call.remote(inputs[index], *(messages[index] for messages in sent)))
        return [messages[-1] for messages in sent]

    def _finish(self, job: _Job | Error) -> dict[str, Any] | Error:
        self._workers.require_open()
        if isinstance(job, Error):
            return job
        outputs: dict[str, Any] = {}
        for message in self._await(job):
            if isinstance(message, Error):
                return message
            outputs.update(message)
        return {name: _own_copy(outputs[name]) for name in self._output_names}

    def _await(self, job: _Job) -> list[Message]:
        for attempt in range(ATTEMPTS):
            if attempt:
                job.results = self._submit(job.inputs)
            try:
                return list(ray.get(job.results))
            except RayError as error:
                loss = str(error)
                self._workers.drop_dead()
        return [RunError(f"the work on this input was lost {ATTEMPTS} times: {loss}")]


def _own_copy(value: Any) -> Any:
    """Copy a value out of Ray's store, where an array is read-only and pins its memory."""
    if isinstance(value, list):
        return [np.array(item) for item in value]
    return None if value is None else np.array(value)
