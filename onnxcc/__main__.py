"""The entry point."""

import sys

from onnxcc.ort.standin.launching import become_python, names_a_program
from onnxcc.system.processes import collect_rarely_until_exit


def main() -> None:
    # A program under `onnxcc exec` need not wait for the other commands to be imported.
    if sys.argv[1:2] == ["exec"] and names_a_program(sys.argv[2:]):
        become_python(sys.argv[2:])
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
