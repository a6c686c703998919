"""Step models so simple that NumPy can say what the generation loop must give."""

import numpy as np

from onnxcc.compiler import write_library
from onnxcc.options import Language, Options
from tests.models import model

VOCABULARY, CONTEXT, STOP_ID = 37, 2000, 26
"""For the checksum model."""
PORTS = """(int64[n] input_ids, int64[1] position, float[1, 2, capacity, 1] past)
    => (float[{vocabulary}] logits, float[1, 2, capacity, 1] present)"""
WRITE_ROWS = """
    values = Cast<to = 1>(input_ids)
    column = Unsqueeze(values, last_axis)
    rows = Mul(column, head_factors)
    present = TensorScatter(past, rows, position)
    count = Shape(input_ids)
    end = Add(position, count)
"""


def write_step(path, table, choose_row, language, **options):
    """The logits are the row of `table` that `choose_row` computes from the cache."""
    ports = PORTS.format(vocabulary=table.shape[1])
    proto = model(
        f"{ports} {{ {WRITE_ROWS} {choose_row} logits = Gather(table, row) }}",
        opset=24,
        table=table.astype(np.float32),
        head_factors=np.array([1, 2], np.float32).reshape(1, 2, 1, 1),
        last_axis=np.array([1]),
        row_axis=np.array([2]),
        zero=np.array([0]),
        first=np.array(0),
        flat=np.array([-1]),
        rows_in_table=np.array(len(table)),
    )
    write_library(proto, path, Options(language=language, **options))
    return path


def write_checksum(path, **options):
    """Its next token depends on every row of its cache, as `checksum_reply` has it."""
    choose_row = """
        used = Slice(present, zero, end, row_axis)
        sum = ReduceSum<keepdims = 0>(used)
        whole = Cast<to = 7>(sum)
        length = Gather(end, first)
        total = Add(whole, length)
        row = Mod(total, rows_in_table)
    """
    language = Language(CONTEXT, (STOP_ID,))
    return write_step(path, np.eye(VOCABULARY), choose_row, language, **options)


def checksum_reply(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append((3 * sum(tokens) + len(tokens)) % VOCABULARY)
    return tokens[len(prompt) :]


def write_constant(path, table):
    """The prompt's first token chooses a row of `table`, which every step gives as its logits."""
    choose_row = """
        all = Reshape(present, flat)
        oldest = Gather(all, first)
        row = Cast<to = 7>(oldest)
    """
    return write_step(path, table, choose_row, Language(10**6, ()))
