"""What the scripts of scenarios share. Each prints every scenario's traceback, or null, as JSON."""

import ctypes
import gc
import json
import os
import sys
import tempfile
import traceback
from contextlib import contextmanager

import cupy

USES_CUPY = os.environ.get("ONNXCC_LAUNCHER") != "driver"
cupy.driver.stand_in_count.restype = ctypes.c_long


def count(name):
    return cupy.driver.stand_in_count(name.encode())


@contextmanager
def counting(*names):
    counts = {name: count(name) for name in names}
    yield counts
    counts.update({name: count(name) - counts[name] for name in names})


@contextmanager
def logging():
    """The lines that libraries write to the standard error."""
    lines, kept = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(kept, 2)
            os.close(kept)
            file.seek(0)
            lines += file.read().splitlines()


def outcome_of(scenario):
    gc.collect()
    try:
        scenario()
    except BaseException:
        return traceback.format_exc()
    return None


def main(scenarios):
    print(json.dumps({name: outcome_of(scenarios[name]) for name in sys.argv[1:]}))
