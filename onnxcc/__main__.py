"""The entry point."""

import sys

from onnxcc.errors import Error
from onnxcc.ort.standin.launching import become_program, become_python, names_a_program
from onnxcc.system.processes import collect_rarely_until_exit


def _become_native(command: list[str]) -> None:
    """Return only after a failure, which the full command then meets again and reports."""
    try:
        become_program(command)
    except KeyboardInterrupt:
        sys.exit(130)
    except (Error, OSError):
        return


def main() -> None:
    # A program under `onnxcc exec` need not wait for the other commands to be imported.
    if sys.argv[1:2] == ["exec"] and names_a_program(sys.argv[2:]):
        become_python(sys.argv[2:])
    if sys.argv[1:4] == ["exec", "--native", "--"] and sys.argv[4:]:
        _become_native(sys.argv[4:])
    if sys.argv[1:] == ["--serve-libonnxruntime"]:
        from onnxcc.ort.native.server import serve

        serve()
        return
    if sys.argv[1:2] == ["compile"]:
        collect_rarely_until_exit()
    try:
        from onnxcc.cli.main import main as run_command
    except KeyboardInterrupt:
        sys.exit(130)
    run_command()


if __name__ == "__main__":
    main()
