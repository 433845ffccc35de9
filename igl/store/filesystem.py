"""File system queries that raise `OSError` for a path that may exist but cannot be inspected.

`Path.exists`, `is_file`, `is_dir` and every glob treat a permission or I/O error as absence, which would
silently drop corpus files or results.
"""

import errno
import glob
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

# Windows gives EINVAL for a name that no file can have, such as a glob pattern.
_ABSENT_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL)


@contextmanager
def _suppress_absence() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT_ERRNOS:
            raise


def _get_mode(path: Path) -> int:
    """`st_mode`, or 0 if `path` is absent."""
    with _suppress_absence():
        return path.stat().st_mode
    return 0


def path_exists(path: Path) -> bool:
    """Whether `path` exists, following symlinks. Raises `OSError` if that cannot be determined."""
    return _get_mode(path) != 0


def is_file(path: Path) -> bool:
    """Whether `path` is a regular file, following symlinks. Raises `OSError` as `path_exists` does."""
    return stat.S_ISREG(_get_mode(path))


def is_directory(path: Path) -> bool:
    """Whether `path` is a directory, following symlinks. Raises `OSError` as `path_exists` does."""
    return stat.S_ISDIR(_get_mode(path))


def list_files(directory: Path, *patterns: str) -> list[Path]:
    """The sorted regular files in `directory` whose names match any of the shell-style `patterns`.

    Returns an empty list if `directory` is absent, and raises `OSError` if it is inaccessible.
    """
    with _suppress_absence():
        matches = (path for path in directory.iterdir() if any(fnmatch(path.name, p) for p in patterns))
        return sorted(filter(is_file, matches))
    return []


def walk_files(directory: Path, is_excluded: Callable[[str], bool]) -> Iterator[Path]:
    """The regular files under `directory`, in no order. Symlinks are followed, into each directory once.

    Files and subdirectories whose name satisfies `is_excluded` are not accessed. Raises `OSError` if any
    other is inaccessible, or is a dangling symlink.
    """
    visited, pending = {directory.resolve()}, [directory]
    while pending:
        for path in sorted(path for path in pending.pop(0).iterdir() if not is_excluded(path.name)):
            if stat.S_ISREG(mode := path.stat().st_mode):
                yield path
            elif stat.S_ISDIR(mode) and not (
                directory.resolve().is_relative_to(real := path.resolve()) or real in visited
            ):
                visited.add(real)
                pending.append(path)


def glob_files(pattern: Path) -> list[Path]:
    """The regular files that match `pattern`, in no order. `**` is recursive.

    Raises `OSError` if a directory that could hold a match is inaccessible.
    """

    def expand_pattern(*parts: str) -> list[Path]:
        # Without the "./", a leading `**` does not match the working directory.
        return list(map(Path, glob.glob(os.path.join(".", *parts), recursive=True)))  # noqa: PTH118, PTH207

    # Repeat the access that glob makes for each component, with its errors.
    parts = pattern.parts
    for index, part in enumerate(parts):
        for parent in expand_pattern(*parts[: index + 1 if part == "**" else index]):
            with _suppress_absence():
                if glob.escape(part) == part:
                    (parent / part).lstat()
                else:
                    os.scandir(parent).close()
    return list(filter(is_file, expand_pattern(*parts)))
