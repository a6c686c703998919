"""Step models of tiny decoders, in the form of each exporter."""

import numpy as np
import pytest

from onnxcc.compiler import Compilation
from onnxcc.dialects import dims, loop, module
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.structured import AttentionOp
from onnxcc.options import Options
from tests.llm.decoders import KINDS, Decoder, Steps
from tests.models import compiled

IDS = np.random.default_rng(1).integers(0, 96, 24).tolist()


def step_module(proto, stage, **options):
    lowered = Compilation(proto, Options(step=True, **options)).lower(stage)
    module.verify(lowered)
    return lowered


def large_buffers(lowered):
    """The buffers, but for the caches, that hold more than a few numbers for each earlier token."""
    sizes = [
        dims.product(shape_of(x.result))
        for x in lowered.walk()
        if isinstance(x, loop.AllocOp) and x.source is None
    ]
    growth = [dims.stride(size, dims.Symbol("position")) for size in sizes]
    return [size for size, n in zip(sizes, growth, strict=True) if n not in (0, 1, None)]


def check_chunks(decoder, steps, ends=(9, 10, 11, 20, 24), tolerance=2e-4):
    expected = decoder.logits(IDS)
    for start, end in zip((0, *ends), ends, strict=False):
        logits = steps.run(IDS[start:end], start)
        np.testing.assert_allclose(logits, expected[end - 1], atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_export_gives_the_same_logits_in_any_chunks(kind):
    decoder = Decoder(kind)
    steps = Steps(compiled(decoder.proto(), step=True), 30)
    check_chunks(decoder, steps)
    check_chunks(decoder, steps, [24])
    assert all(
        np.isnan(x[:, :, 24:]).all() and np.isfinite(x[:, :, :24]).all() for x in steps.caches
    )


@pytest.mark.parametrize("kind", KINDS)
def test_attention_is_fused_and_neither_a_cache_nor_a_mask_is_stored(kind):
    lowered = step_module(Decoder(kind).proto(), "loop")
    assert sum(isinstance(op, AttentionOp) for op in lowered.walk()) == 2
    assert not large_buffers(lowered)
