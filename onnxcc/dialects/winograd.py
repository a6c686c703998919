"""The `graph` ops of Winograd's 3 x 3 convolution, F(m, 3), with channels last.

A tile of m x m outputs needs a patch of (m + 2) x (m + 2) inputs. Once patch and filter are
transformed, the convolution is one GEMM for each of those points: for m = 4, 36 multiplications in
place of 144.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.irdl import operand_def, prop_def

from onnxcc.dialects import dims
from onnxcc.dialects.attributes import DimsAttr, IntAttr, TensorType, shape_of
from onnxcc.dialects.base import Op, expect, op_definition
from onnxcc.dialects.graph import TensorOp

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transforms:
    """The matrices B', G and A' of Y = A' [(G g G') * (B' d B)] A, for a patch d and a filter g."""

    patch: Matrix
    filter: Matrix
    result: Matrix


TRANSFORMS = {
    # Interpolation at 0, 1, -1 and infinity.
    2: Transforms(
        patch=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        filter=((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
        result=((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    # At 0, 1, -1, 2, -2 and infinity.
    4: Transforms(
        patch=(
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        filter=(
            (1 / 4, 0, 0),
            (-1 / 6, -1 / 6, -1 / 6),
            (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6),
            (1 / 24, -1 / 12, 1 / 6),
            (0, 0, 1),
        ),
        result=(
            (1, 1, 1, 1, 1, 0),
            (0, 1, -1, 2, -2, 0),
            (0, 1, 1, 4, 4, 0),
            (0, 1, -1, 8, -8, 1),
        ),
    ),
}


class _TileOp(TensorOp):
    tile = prop_def(IntAttr)
    input = operand_def(TensorType)

    def verify_(self) -> None:
        expect(self.tile.data in TRANSFORMS, "there is no transform for this tile")
        self.expect_result(self.input, self.shape)


@op_definition
class PatchesOp(_TileOp):
    """The transformed patches of an image: [n, h, w, c] gives [n, rows, columns, points, c]."""

    name = "graph.winograd_patches"
    pads = prop_def(DimsAttr)

    def verify_(self) -> None:
        super().verify_()
        source = shape_of(self.input)
        expect((len(source), len(self.shape), len(self.pads.data)) == (4, 5, 2), "a rank is wrong")
        points = (self.tile.data + 2) ** 2
        self.expect_result(self.input, (source[0], *self.shape[1:3], points, source[3]))


@op_definition
class TilesOp(_TileOp):
    """The inverse transform of the GEMMs: [n, rows, columns, points, m] gives [n, h, w, m]."""

    name = "graph.winograd_tiles"

    def verify_(self) -> None:
        super().verify_()
        expect(len(self.shape) == 4, "the result must have rank 4")
        batch, *spatial, channels = self.shape
        counts = [dims.ceildiv(size, self.tile.data) for size in spatial]
        wanted = (batch, *counts, (self.tile.data + 2) ** 2, channels)
        expect(shape_of(self.input) == wanted, "the tiles do not cover the result")


OPS: list[type[Op]] = [PatchesOp, TilesOp]
