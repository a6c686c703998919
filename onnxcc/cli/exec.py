"""`onnxcc exec`"""

from __future__ import annotations

from typing import Annotated

import typer

from onnxcc.ort.standin.launching import become_program, become_python, names_a_program

SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}
"""Parser settings that leave the program's own flags to the program."""


def exec_program(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT | -m MODULE | -c CODE | --native -- PROGRAM [ARGS]...",
            help="As for `python`, or with --native any command.",
        ),
    ],
    native: Annotated[
        bool, typer.Option("--native", help="Run a program that uses ONNX Runtime's C library.")
    ] = False,
) -> None:
    """Run a program with onnxcc in place of ONNX Runtime."""
    if native:
        become_program(program)
    if not names_a_program(program):
        raise typer.BadParameter(
            f"{program[0]} is not a script, -m or -c; set Python's options by its environment"
            " variables, such as PYTHONUNBUFFERED"
        )
    become_python(program)
