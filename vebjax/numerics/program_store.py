"""Compiled programs on disk: files under their keys, in a folder of bounded size that only the user can write.

Loading a program runs its code, so nothing that another user could have written is read. Any fault of the folder or
of a file counts as a miss.
"""

import contextlib
import hashlib
import math
import os
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

import platformdirs

FOLDER_VARIABLE, SIZE_VARIABLE = "VEBJAX_CACHE_DIR", "VEBJAX_CACHE_MB"
_DEFAULT_MB = 500  # about a thousand programs
_SUFFIX = ".program"
_SEAL_BYTES = hashlib.sha256().digest_size


def _seal(key: str, content: bytes) -> bytes:
    """It covers the key, so that a file under another's name is refused like a damaged one."""
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(path: Path, status: os.stat_result) -> bool:
    if os.name != "posix":
        return path.is_relative_to(Path.home())  # Windows has no such modes, but keeps others out of a user's profile
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _limit_bytes() -> float:
    text = os.environ.get(SIZE_VARIABLE) or _DEFAULT_MB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return 1e6 * float(text)
    raise ValueError(f"{SIZE_VARIABLE} must be a number of megabytes, or 0 to keep nothing on disk; got {text!r}")


class ProgramStore(NamedTuple):
    folder: Path
    limit: float  # bytes

    @classmethod
    def of_user(cls) -> "ProgramStore | None":
        """As the environment asks, or None if it turns the store off."""
        if not (limit := _limit_bytes()):
            return None
        root = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("vebjax")
        # A folder for each user, so that several can name one root.
        name = f"programs-{os.geteuid()}" if os.name == "posix" else "programs"
        return cls(Path(os.path.expanduser(root), name), limit)

    def _path(self, key: str) -> Path:
        if not _is_private(self.folder, self.folder.stat()):
            raise PermissionError(f"others can write in {self.folder}")
        return self.folder / f"{key}{_SUFFIX}"

    def read(self, key: str) -> bytes | None:
        try:
            path = self._path(key)
            with path.open("rb") as file:
                # Asked of the open file, since the folder may have been swapped after its own check.
                if not _is_private(path, os.fstat(file.fileno())):
                    return None
                seal, content = file.read(_SEAL_BYTES), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # marks it as lately used
        return content if seal == _seal(key, content) else None

    def write(self, key: str, content: bytes) -> None:
        """Whole or not at all, so that processes can share the folder."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = self._path(key)
            # A draft that a kill leaves behind has the suffix too, so it is evicted in its turn.
            descriptor, draft = tempfile.mkstemp(_SUFFIX, dir=self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_seal(key, content) + content)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
                self._evict()

    def _evict(self) -> None:
        """Delete the files least lately used, until the rest are within the limit."""
        files = []
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self.limit:
                path.unlink(missing_ok=True)
