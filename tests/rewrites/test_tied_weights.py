"""A table that a matmul uses too is stored once, and only if every bit agrees."""

import numpy as np
import pytest

import onnxcc
from tests.models import assert_same, check, compiled, model, onnxruntime_outputs, ops_of, random

IDS = {"ids": np.array([0, 299, -1, 17])}


def floats(table, head):
    kind = "float16" if table.dtype == np.float16 else "float"
    text = (
        f"(int64[n] ids) => ({kind} x, {kind} y) {{ x = Gather(table, ids) y = MatMul(x, head) }}"
    )
    return model(text, table=table, head=head)


def four_bits():
    return model(
        """(int64[n] ids) => (float x, float y) {
            rows = Reshape(codes, shape)
            x = com.microsoft.GatherBlockQuantized <block_size = 32> (rows, ids, scales)
            y = com.microsoft.MatMulNBits <K = 64, N = 300, block_size = 32> (x, codes, scales)
        }""",
        domains={"com.microsoft": 1},
        codes=np.random.default_rng(0).integers(0, 256, (300, 2, 16), np.uint8),
        scales=random(300, 2) / 8,
        shape=np.array([300, 32]),
    )


def stored_ranks(proto):
    ranks = (len(op.sizes) for op in ops_of(proto, "partitioned", "graph.constant"))
    return [rank for rank in ranks if rank]


@pytest.mark.parametrize(
    ("proto", "tables", "tolerance"),
    [
        (floats(table := random(300, 24), table.T), 1, 1e-4),
        (floats(half := table.astype(np.float16), half.T), 1, 2e-2),
        (four_bits(), 2, 1e-4),
    ],
    ids=["float32", "float16", "int4"],
)
def test_only_the_panels_are_stored(proto, tables, tolerance):
    assert stored_ranks(proto) == [3] * tables
    check(proto, IDS, atol=tolerance)


def test_an_index_is_still_checked():
    with pytest.raises(onnxcc.RunError, match=r"Gather 'x'.*300"):
        compiled(floats(table, table.T)).run({"ids": np.array([300])})


def test_a_model_whose_last_weight_differs_does_not_get_the_tied_code(tmp_path):
    changed = table.copy()
    changed[-1, -1] += 1
    assert sorted(stored_ranks(floats(changed, table.T))) == [2, 3]
    for each in (table, changed):
        (path := tmp_path / "model.onnx").write_bytes(floats(each, table.T).SerializeToString())
        expected = onnxruntime_outputs(floats(each, table.T), IDS)[0]
        assert_same(onnxcc.compile(path).run(IDS)["x"], expected, 0, 0)
