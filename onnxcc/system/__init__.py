"""What the package asks of the system that it runs on, where Linux, macOS and Windows differ."""

import platform
import sys


def name() -> str:
    """This machine's platform as `--target` spells it, whether or not there is such a target."""
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    return f"{machine}-{system}"
