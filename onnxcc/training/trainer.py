"""`Trainer`: fine-tunes an ONNX model with a compiled step."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxcc import compiler
from onnxcc.dialects.dtypes import Array
from onnxcc.errors import Error, InputError
from onnxcc.frontend.reader import ModelFile, ModelSource, read_model
from onnxcc.frontend.writer import publish_model
from onnxcc.options import Options, ProviderChoice, with_providers
from onnxcc.runtime.gpu.arrays import DeviceArray
from onnxcc.runtime.model import Model
from onnxcc.system.outputs import require_no_input
from onnxcc.training import checkpoints
from onnxcc.training.losses import Loss
from onnxcc.training.optimizers import Optimizer, require_optimizer
from onnxcc.training.steps import LOSS, NEXT, SEED, STEPS, Recipe


@contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


class Trainer:
    """Trains the initializers that `train` names, or matches with patterns such as `"head.*"`.

    `loss` is one of the losses, or the name of a tensor whose sum is the loss. `seed` decides
    what Dropout drops. `providers` and `threads` are as for `onnxcc.compile`.
    """

    def __init__(
        self,
        model: ModelSource,
        loss: Loss | str,
        optimizer: Optimizer,
        train: Iterable[str],
        *,
        seed: int = 0,
        providers: Iterable[ProviderChoice] = (),
        threads: int = 0,
    ) -> None:
        require_optimizer(optimizer)
        if not isinstance(loss, Loss | str):
            raise InputError(f"the loss must be one of onnxcc's, or a tensor's name, not {loss!r}")
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
            raise InputError(f"the seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
        self._providers, self._threads = list(providers), threads
        self._recipe = Recipe(read_model(model).detached(), loss, optimizer, train)
        self._state: dict[str, Any] = self._recipe.initial_state(int(seed))
        self._spare: dict[str, Any] = {}
        """The state before the last step. The next step writes into its buffers."""
        self._lock = threading.Lock()
        self._training = self._compile(self._recipe.training(self._state))

    def _compile(self, model: ModelFile) -> Model:
        return compiler.compile(model, providers=self._providers, threads=self._threads)

    @cached_property
    def _evaluation(self) -> Model:
        return self._compile(self._recipe.evaluation(self._snapshot()))

    def _snapshot(self) -> dict[str, Array]:
        return {key: np.asarray(value) for key, value in self._state.items()}

    @property
    def steps(self) -> int:
        """How many steps it has taken, including those before a checkpoint."""
        return int(self._state[STEPS])

    def parameters(self) -> dict[str, Array]:
        """Copies of the trained initializers, and of their batch norms' statistics."""
        with self._lock:
            return {name: np.array(self._state[key]) for name, key in self._recipe.keys.items()}

    def _feeds(self, batch: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise InputError(f"give a batch by name, in a dict, not as {type(batch).__name__}")
        names = [port.name for port in self._training.inputs if port.name not in self._state]
        for name in batch.keys() - names:
            known = ", ".join(map(repr, names))
            raise InputError(f"the model has no input {name!r}; a batch has {known}")
        return {**batch, **state}

    def step(self, batch: Mapping[str, Any]) -> float:
        """Train on the model's inputs and the loss's target. Gives the loss before the update.

        The next state goes into buffers of its own, so a step that fails has changed nothing.
        """
        with self._lock:
            state, model = self._state, self._training
            spare, self._spare = self._spare, {}
            changing = [key for key in state if key != SEED]
            buffers, on_gpu = {}, set()
            for key in changing:
                if model.device != "cuda" or key == STEPS:
                    buffers[key + NEXT] = spare[key] if spare else np.empty_like(state[key])
                elif isinstance(spare.get(key), DeviceArray):
                    buffers[key + NEXT] = spare[key]
                else:  # the first steps move the state to the GPU, where it stays
                    on_gpu.add(key + NEXT)
            loss, *values = model._run_in_order(self._feeds(batch, state), on_gpu, buffers=buffers)
            self._state = state | dict(zip(changing, values, strict=True))
            self._spare = state
            return float(loss)

    def evaluate(self, batch: Mapping[str, Any]) -> tuple[float, dict[str, Any]]:
        """The loss and the model's outputs, with nothing dropped and nothing changed."""
        with self._lock:
            # Each simulated library has a GPU of its own.
            state = self._snapshot() if self._training.simulated else self._state
            weights = {key: state[key] for key in self._recipe.keys.values()}
            outputs = self._evaluation.run(self._feeds(batch, weights))
        return float(outputs.pop(LOSS)), outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint: the weights, the optimiser's moments, the seed and the step count."""
        require_no_input(Path(path), self._recipe.model.paths, Error)
        with self._lock, _writing(path):
            checkpoints.save(Path(path), self._snapshot())

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint. If it does not fit, nothing changes."""
        with self._lock:
            self._state = checkpoints.load(Path(path), self._state)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ordinary ONNX model with the trained weights, set for inference."""
        model = self._recipe.inference(self.parameters())
        with _writing(path):
            publish_model(model, Path(path), data_name=None)

    def compile(self, output: str | os.PathLike[str], *, target: str | None = None) -> None:
        """Write the training step as a library with its C header. It starts from this state."""
        options = replace(with_providers(Options(), self._providers), target=target)
        with self._lock:
            model = self._recipe.training(self._snapshot(), as_defaults=True)
            compiler.write_library(model, Path(output), options)
