"""The compiler's options: everything besides the model that decides what a library holds."""

from __future__ import annotations

import hashlib
import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxcc.errors import InputError, NeedsPython
from onnxcc.system.records import record

if TYPE_CHECKING:
    from onnxcc.plugins.catalog import Plugin

PYTHON = "python"
"""The provider that builds strings and decodes images. Its libraries run only from Python."""

PROVIDERS = {"CUDAExecutionProvider": "cuda", "CPUExecutionProvider": "cpu"}
"""ONNX Runtime's name for each provider that is built in, and the short one."""

GPU_IMAGES = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120")
"""The GPUs that a library can hold PTX for."""
IMAGES_VARIABLE = "ONNXCC_GPU_IMAGES"

WEIGHT_TYPES = ("int8", "int4")
"""What weights can be quantised to."""

PRECISIONS = ("float16", "bfloat16")
"""What the GPU can round the operands of float32 contractions to."""

ProviderChoice: TypeAlias = str | tuple[str, Mapping[str, Any]]
"""A provider's name, alone or with its options."""

Sizes: TypeAlias = tuple[int | None, ...]
"""An input's sizes. None keeps a size as the model declares it."""


@record
class Binding:
    """A value for one of the model's tensors. Two are equal if their bits are."""

    name: str
    array: NDArray[Any] = field(compare=False, repr=False)
    is_typed: bool
    """False if the value was given as plain numbers, which take the tensor's type."""
    digest: str
    converts: bool = False
    """Whether an array of another type may become the input's, as one from a file may."""

    @staticmethod
    def of(name: str, value: Any) -> Binding:
        try:
            array = np.array(value)
        except (ValueError, TypeError) as error:
            raise InputError(f"the value of {name!r} is not an array: {error}") from None
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        digest = hashlib.sha256(repr((array.dtype, array.shape)).encode() + content).hexdigest()
        return Binding(name, array, isinstance(value, np.ndarray | np.generic), digest)


@record
class GpuSettings:
    """How a library queues its work on the GPU. They do not change the library."""

    stream: int | None = None
    """The handle of a CUDA stream of the caller's. Each run starts after the work on it."""
    cuda_graphs: bool = True


@record
class Language:
    """What the runtime's generation loop needs to know of a language model."""

    context_length: int
    stop_ids: tuple[int, ...]
    text_files: Binding | None = None
    """The bytes of a ZIP archive with the tokenizer's files, for a library that stands alone."""


@record
class Choice:
    """A schedule that tuning prefers to a kernel's default. Both are written as reports do."""

    kernel: str
    """The digest of what it computes."""
    default: str
    schedule: str
    note: str = field(default="", compare=False, repr=False)


@record
class Options:
    """The `repr` is part of the cache key, so it must show all that affects the library."""

    providers: tuple[str, ...] = ("cpu",)
    """The providers' names, in order of priority."""
    plugins: tuple[Plugin, ...] = field(default=(), kw_only=True)
    """The providers that are not built in."""
    declined: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    """The partitions that engines failed to compile, each as a provider and one of its tensors."""
    simulates: bool = False
    """Whether the GPU's kernels are compiled for the simulator, in place of PTX."""
    uses_tf32: bool = False
    """Whether the GPU may round the operands of a float32 GEMM to TF32's 10 bits of mantissa."""
    images: tuple[str, ...] = field(default=(), kw_only=True)
    """The `GPU_IMAGES` that were asked for, if any."""
    device_id: int = field(default=0, repr=False)
    """The GPU to load the library on. One library serves them all."""
    gpu: GpuSettings = field(default=GpuSettings(), repr=False, kw_only=True)
    target: str | None = None
    """The name of a platform or of an instruction set, or None for this very machine."""
    prefix: str | None = None
    """What the library's symbols start with, in place of `onnxcc`."""
    level: int = 3
    """The optimisation level, from 0 to 3."""
    enabled: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()
    """The names of passes that run, and that do not, whatever the level."""
    quantize: str | None = field(default=None, kw_only=True)
    """The precision that constant weights are rounded to, one of `WEIGHT_TYPES`."""
    precision: str | None = field(default=None, kw_only=True)
    """The type that the GPU multiplies float32 operands in, one of `PRECISIONS`."""
    tuning: tuple[Choice, ...] = field(default=(), kw_only=True)
    shapes: tuple[tuple[str, Sizes], ...] = ()
    """Fixed shapes by input name. A key that names a dimension has a single size."""
    named_sizes: tuple[tuple[str, int], ...] = ()
    denoted_sizes: tuple[tuple[str, int], ...] = ()
    """Sizes for the inputs' free axes, by name and by denotation. Unknown keys are ignored."""
    bindings: tuple[Binding, ...] = ()
    """Values that turn inputs, or tensors of the main graph, into constants."""
    fed_defaults: tuple[str, ...] | None = None
    """The initializers that stay inputs. By default, all that decide nothing of the structure."""
    spreads_sizes: bool = True
    """Whether a size that `shapes` or `bindings` gives an axis holds for others of its name."""
    probe: str | None = None
    """A tensor to compute in place of the model's outputs."""
    fetched: tuple[str, ...] = ()
    """Tensors of the main graph that are outputs too."""
    step: bool = False
    """Whether the model is a language model's decoder, to be compiled as a step model."""
    parallel: bool = False
    """Whether kernels and calls that do not depend on each other may run at the same time."""
    profiles: bool = False
    """Whether the library can report each launch to `runtime/launches.py`."""
    keeps_maps: bool = field(default=False, kw_only=True)
    """Whether a standalone library has maps as ports: each a port of keys, then one of values."""
    language: Language | None = field(default=None, kw_only=True)
    """Set for the step model of a decoder, whose library then has the generation loop."""

    @property
    def engines(self) -> list[str]:
        """The providers that run their partitions themselves."""
        return [each.name for each in self.plugins if each.is_engine]

    @property
    def gpu_images(self) -> tuple[str, ...]:
        """The GPUs to compile for. The simulator is the newest of them, so it needs only one."""
        return self.images or (("sm_80",) if self.simulates else ("sm_80", "sm_90a"))

    def require_no_engine(self) -> None:
        if self.engines:
            raise NeedsPython(
                f"a standalone library cannot hold {self.engines[0]}, which runs its partitions "
                "from Python: name it to an InferenceSession, or compile without it"
            )

    def without(self, provider: str) -> Options:
        return replace(
            self,
            providers=tuple(name for name in self.providers if name != provider),
            plugins=tuple(each for each in self.plugins if each.name != provider),
        )

    @staticmethod
    def of(shapes: Mapping[str, int | Sequence[int | None]], bind: Mapping[str, Any]) -> Options:
        return Options(
            shapes=tuple((name, _sizes(name, shape)) for name, shape in shapes.items()),
            bindings=tuple(Binding.of(name, value) for name, value in bind.items()),
        )


def provider_choices(providers: Iterable[ProviderChoice]) -> dict[str, Mapping[str, Any]]:
    """The options of each provider, by its short name if it has one. The first mention counts."""
    chosen: dict[str, Mapping[str, Any]] = {}
    is_list = isinstance(providers, Iterable) and not isinstance(providers, str)
    choices: Iterable[object] = providers if is_list else [providers]
    for choice in choices:
        match (choice, {}) if isinstance(choice, str) else choice:
            case (str(name), Mapping() as settings):
                chosen.setdefault(PROVIDERS.get(name, name), settings)
            case _:
                raise InputError(f"a provider is a name, or a name and a dict, not {choice!r}")
    return chosen


def with_providers(options: Options, providers: Iterable[ProviderChoice]) -> Options:
    """`options`, with a list of providers as ONNX Runtime takes it. The CPU always takes the rest.

    A provider's options that only other runtimes have are ignored.
    """
    chosen = provider_choices(providers)
    plugins = {each.name: each for each in _plugins(chosen)}
    names = (name for name in chosen if name in PROVIDERS.values() or name in plugins)
    first = [name for name in options.providers if name == PYTHON]
    cuda = chosen.get("cuda", {})
    for settings in (chosen.get("cpu", {}), cuda):
        options = with_rounding(options, settings.get("quantize"), settings.get("precision"))
    if options.precision and "cuda" not in chosen:
        raise InputError(
            f"precision {options.precision} needs the cuda provider, since a CPU multiplies "
            "16-bit floats no faster: name that provider, or use quantize"
        )
    return replace(
        options,
        providers=tuple(dict.fromkeys([*first, *names, "cpu"])),
        plugins=tuple(plugins.values()),
        simulates=_flag(cuda, "simulate"),
        uses_tf32=_flag(cuda, "use_tf32"),
        images=_images(cuda) if "cuda" in chosen else (),
        device_id=device_number(cuda.get("device_id", 0)),
        gpu=GpuSettings(_stream(cuda), _flag(cuda, "enable_cuda_graph", default=True)),
    )


def with_rounding(options: Options, quantize: object, precision: object) -> Options:
    """`options`, with these ways to trade accuracy for speed. None leaves one as it is."""

    def chosen(name: str, value: object, earlier: str | None, known: Sequence[str]) -> str | None:
        if value is None:
            return earlier
        if not isinstance(value, str) or value not in known:
            raise InputError(f"{name} must be {' or '.join(known)}, not {value!r}")
        if earlier not in (None, value):
            raise InputError(f"{name} is given as both {earlier} and {value}")
        return str(value)

    return replace(
        options,
        quantize=chosen("quantize", quantize, options.quantize, WEIGHT_TYPES),
        precision=chosen("precision", precision, options.precision, PRECISIONS),
    )


def is_provider(name: str) -> bool:
    """Whether `name` is the short name of a built-in provider, or the name of a plug-in."""
    if name in PROVIDERS.values():
        return True
    from onnxcc.plugins import catalog  # few sessions need it

    return name != PYTHON and catalog.exists(name)


def plugin_names() -> list[str]:
    """The names of the installed plug-ins."""
    from onnxcc.plugins import catalog

    taken = {PYTHON, *PROVIDERS, *PROVIDERS.values()}
    return [name for name in catalog.installed() if name not in taken]


def _plugins(chosen: Mapping[str, Mapping[str, Any]]) -> Iterator[Plugin]:
    """Load the chosen plug-ins, and warn of any that fails. Any after the CPU is skipped."""
    for name in chosen:
        if not is_provider(name):
            known = ", ".join([*PROVIDERS.values(), *plugin_names()])
            raise InputError(f"there is no provider {name!r}: choose from {known}")
    for name in itertools.takewhile(lambda name: name != "cpu", chosen):
        if name not in PROVIDERS.values():
            from onnxcc.plugins import catalog

            try:
                yield catalog.Plugin.of(name, chosen[name])
            except InputError:
                raise
            except Exception as error:
                catalog.warn(catalog.fallback_message(name, "is not available", error))


def _flag(settings: Mapping[str, Any], name: str, default: bool = False) -> bool:
    text = str(settings.get(name, default)).lower()
    if text not in ("0", "1", "false", "true"):
        raise InputError(f"the provider option {name} must be 0 or 1, not {settings[name]!r}")
    return text in ("1", "true")


def _images(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The images that the option names, or else the environment."""
    source = "images" if "images" in settings else IMAGES_VARIABLE
    given = settings.get("images", os.environ.get(IMAGES_VARIABLE, ""))
    names = re.findall(r"[^\s,+]+", given) if isinstance(given, str) else tensor_names(given)
    if unknown := [name for name in names if name not in GPU_IMAGES]:
        raise InputError(f"{source} names {unknown[0]!r}: choose from {', '.join(GPU_IMAGES)}")
    return tuple(name for name in GPU_IMAGES if name in names)


def _stream(settings: Mapping[str, Any]) -> int | None:
    """As in ONNX Runtime, a handle of 0 means that there is no stream."""
    text = str(settings.get("user_compute_stream", 0))
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) < 2**63):
        raise InputError(f"user_compute_stream must be a CUDA stream's handle, not {text!r}")
    return int(text) or None


def device_number(value: object) -> int:
    text = str(value)
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InputError(f"device_id must be a GPU's number, from 0, not {value!r}")
    return int(text)


def pass_names(names: Iterable[str]) -> tuple[str, ...]:
    """The names, sorted for the cache key. A single string counts as one name."""
    return tuple(sorted(tensor_names(names)))


def tensor_names(names: Iterable[str]) -> tuple[str, ...]:
    """The names in order, without repeats. A single string counts as one name."""
    listed = [*names] if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return tuple(dict.fromkeys(map(str, listed)))


def _sizes(name: str, shape: int | Sequence[int | None]) -> Sizes:
    try:
        sizes = shape if isinstance(shape, Iterable) else [shape]
        return tuple(None if size is None else operator.index(size) for size in sizes)
    except TypeError:
        raise InputError(f"the shape of {name!r} must hold integers or None: {shape!r}") from None
