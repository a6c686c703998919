"""Where files go, and whose they are."""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path

if sys.platform == "win32":
    SPARE_FOLDERS: tuple[str, ...] = ()

    def _cache_home() -> str:
        return os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local")

    def is_own(path: Path) -> bool:
        """Whether this user owns it. Access lists are not read: a profile's keep others out."""
        path.stat()  # raises if it is absent
        return True

    def is_private(path: Path) -> bool:
        return is_own(path)

    def forbids_code(folder: Path) -> bool:
        return False

    _FLUSHABLE = "r+b"

else:
    import grp
    import pwd

    SPARE_FOLDERS = ("/var/tmp", "/dev/shm") if sys.platform == "linux" else ("/var/tmp",)
    """For temporary files, when the usual folder fails."""

    def _cache_home() -> str:
        return os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")

    def is_own(path: Path) -> bool:
        return path.stat().st_uid == os.geteuid()

    def is_private(path: Path) -> bool:
        """Whether only this user and the superuser can change it."""
        status = path.stat()
        return (
            status.st_uid in (os.geteuid(), 0)
            and not status.st_mode & stat.S_IWOTH
            and (not status.st_mode & stat.S_IWGRP or _is_own_group(status.st_gid))
        )

    def _is_own_group(number: int) -> bool:
        """Whether the group is this user's private one, as many systems give each user."""
        try:
            group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid())
        except KeyError:
            return False
        return number == user.pw_gid != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}

    def forbids_code(folder: Path) -> bool:
        """Whether no library can be loaded from it. Only Linux has the flag."""
        try:
            return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))
        except OSError:
            return True

    _FLUSHABLE = "rb"


def cache_home() -> Path:
    """The folder that holds the caches of this user's programs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or _cache_home())


def flush(path: Path) -> None:
    """Wait until the file has reached the disk."""
    with path.open(_FLUSHABLE) as file:
        os.fsync(file.fileno())
