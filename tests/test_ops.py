"""A user's own operators."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import onnxcc
from onnxcc import cache, ops
from onnxcc.frontend import registry
from onnxcc.ops import Tensor
from tests.models import assert_same, model, random

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    copy = registry.OPERATORS.copy()
    copy.update((key, dict(versions)) for key, versions in registry.OPERATORS.items())
    monkeypatch.setattr(registry, "OPERATORS", copy)
    monkeypatch.setattr(cache, "USER_OPERATORS", set())


def answer(node):
    proto = model(f"(float[1] x) => (float y) {{ y = {node}(x) }}", domains={"mine": 1})
    return onnxcc.InferenceSession(proto.SerializeToString()).run(None, {"x": [1]})[0].item()


def test_the_example():
    example = runpy.run_path(str(ROOT / "examples/custom_operator.py"))
    library = onnxcc.compile(example["MODEL"].encode())
    for shape, shift in [((3, 5), 2), ((1, 20), -43), ((2, 0), 1)]:
        x = random(*shape)
        expected = np.roll(x / np.linalg.norm(x, axis=1, keepdims=True), shift, 1)
        assert_same(library.run({"x": x, "shift": shift})["y"], expected)


def test_the_guide_shows_the_example_and_lists_every_name():
    guide = (ROOT / "docs/models.md").read_text()
    [code] = re.findall(r"```python\n(@onnxcc.operator.*?)```", guide, re.DOTALL)
    assert code in (ROOT / "examples/custom_operator.py").read_text()
    assert [name for name in ops.__all__ if not re.search(rf"[`.]{name}\b", guide)] == []


def test_a_new_definition_is_never_served_an_old_library():
    def define(factor):
        @onnxcc.operator("Scale", domain="mine")
        def scale(x: Tensor) -> Tensor:
            return x * factor

    for factor in (2, 3):
        define(factor)
        assert answer("mine.Scale") == factor


def test_a_replaced_standard_operator_neither_reads_nor_spoils_the_cache(monkeypatch):
    assert answer("Neg") == -1
    with monkeypatch.context() as patch:
        patch.setitem(registry.OPERATORS, ("", "Neg"), {})
        patch.setattr(cache, "USER_OPERATORS", set())

        @onnxcc.operator("Neg")
        def neg(x: Tensor) -> Tensor:
            return x + 6

        assert answer("Neg") == 7
    assert answer("Neg") == -1


def test_negative_axes_count_from_the_end():
    @onnxcc.operator("Thrice", domain="mine")
    def thrice(x: Tensor) -> Tensor:
        return ops.reduce("add", ops.concat([x, x, x], -1), [-1])

    assert answer("mine.Thrice") == 3


def test_misuse_of_the_decorator_is_named():
    with pytest.raises(TypeError, match="give the operator's name"):
        onnxcc.operator(lambda x: x)
    with pytest.raises(TypeError, match="parameter 'x' of Bare needs an annotation"):
        onnxcc.operator("Bare", domain="mine")(lambda x: x)
