"""Chooses Winograd's algorithm for the 3 x 3 convolutions on which it wins."""

from __future__ import annotations

import numpy as np

from onnxcc.dialects import dims, graph, winograd
from onnxcc.dialects.attributes import shape_of
from onnxcc.dialects.builders import products, tensors
from onnxcc.dialects.builders.tensors import Tensor
from onnxcc.dialects.dtypes import DType

FEWEST_CHANNELS = 16
"""With fewer, the transforms cost more than the products save."""
SMALLEST_IMAGE = {4: 12, 2: 6}
"""For each tile, the shortest side that has enough tiles to repay reading the larger weights."""
LARGEST_SAFE_WEIGHT = 2.0**60


def tile_for(op: graph.ConvOp) -> int | None:
    """The side of the tiles, if the sizes of `op` suit any."""
    geometry = op.window.data, op.strides.data, op.dilations.data, op.groups.data
    if geometry != ((3, 3), (1, 1), (1, 1), 1) or op.dtype is not DType.F32:
        return None
    if not all(dims.surely_le(FEWEST_CHANNELS, shape_of(x)[-1]) for x in op.operands):
        return None
    side = min(dims.bounds(size)[1] for size in op.shape[1:3])
    return next((tile for tile, least in SMALLEST_IMAGE.items() if side >= least), None)


def use_winograd(op: graph.ConvOp) -> Tensor | None:
    """conv(x, w) -> tiles(patches(x) @ transformed w), with a product for each point of a patch."""
    x, weights = Tensor(op.input), Tensor(op.weights).known
    if (tile := tile_for(op)) is None or weights is None:
        return None
    depth, filters = weights.shape[0] // 9, weights.shape[1]
    if not np.abs(weights).max() < LARGEST_SAFE_WEIGHT:
        return None

    matrix = np.array(winograd.TRANSFORMS[tile].filter)
    transformed = np.kron(matrix, matrix) @ weights.reshape(9, depth * filters)
    grid, points = (op.shape[0], *(dims.ceildiv(n, tile) for n in op.shape[1:3])), len(transformed)
    shape = (*grid, points, depth)
    patches = tensors.build(winograd.PatchesOp, [x], op.dtype, shape, tile=tile, pads=op.pads.data)
    rows = tensors.move_axis(tensors.reshape(patches, [dims.product(grid), points, depth]), 1, 0)
    sums = products.matmul(
        rows, tensors.constant(transformed.reshape(-1, depth, filters), op.dtype)
    )
    sums = tensors.reshape(tensors.move_axis(sums, 0, 1), (*grid, points, filters))
    return tensors.build(winograd.TilesOp, [sums], op.dtype, op.shape, tile=tile)
