"""Runs compiled libraries. It needs NumPy alone; `c/` holds the code linked into each library."""

from pathlib import Path

C_SOURCES = Path(__file__).with_name("c")
