"""Errors that the command line reports."""

import difflib
import errno
import os
import re
import shlex
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

STOPPED = 128 + signal.SIGTERM  # The exit status after that signal.


class UserError(ValueError):
    """Bad input or an impossible setting. The command line prints the message alone, with no traceback."""


class MissingTraining(UserError):
    """A run was asked for weights that it has not finished training, or no longer has."""


class Crash(RuntimeError):
    """A process of the job failed, through no fault in the settings."""

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(reason)
        self.traceback = traceback


def one_line(error: BaseException) -> str:
    """A library's error message, fit to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about a `word` that is not `known`."""
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, known, 1))


@contextmanager
def expecting(expectation: str) -> Iterator[None]:
    """Around a first try of a user's own code. If that fails, the error says what was expected of it, and why."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{expectation}: {one_line(error):.400}") from error


def describe(value: object) -> str:
    """What a user's own code returned, for a message."""
    if (shape := getattr(value, "shape", None)) is not None:
        return f"{str(getattr(value, 'dtype', '')).removeprefix('torch.')} {list(shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def listed(names: Iterable[object], most: int = 12) -> str:
    shown = [repr(str(name)) for name in islice(names, most + 1)]
    return ", ".join(shown[:most]) + ", …" * (len(shown) > most)


def as_typed(key: str, value: str | Sequence[str]) -> str:
    """An override that can be pasted into a shell, with the quotes that it and Hydra need."""

    def quoted(text: str) -> str:
        if re.fullmatch(r"(?!(?:true|false|null|nan|inf)$)[a-z_*][\w.*]*|0|[1-9]\d*", text, re.ASCII | re.IGNORECASE):
            return text
        return '"' + text.replace('"', r"\"").replace("${", r"\${") + '"'

    return shlex.quote(f"{key}={quoted(value) if isinstance(value, str) else '[' + ','.join(map(quoted, value)) + ']'}")


def typed_path(key: str, path: Path | str) -> str:
    """The same for a path, which is relative if it lies in the working directory."""
    path = Path(path).absolute()
    return shlex.quote(f"{key}={path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}")


def storage_error(error: BaseException | None, path: object = None) -> UserError | None:
    """One line, if the disk is to blame for `error` or for one that led to it. Some libraries give only its text."""
    while error is not None and not isinstance(error, UserError):
        in_text = re.search(r"os error (\d+)|\[Errno (\d+)\]", str(error))
        code = getattr(error, "errno", None) or (in_text and int(in_text[1] or in_text[2]))
        where = path or getattr(error, "filename", None) or "a file"
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return UserError(f"cannot write {where}: {os.strerror(code)}. Make room, and the same command goes on")
        if code in (errno.EROFS, errno.EACCES, errno.EPERM) or (path and isinstance(error, OSError) and code):
            return UserError(f"cannot {'write' if path else 'use'} {where}: {os.strerror(code)}")
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def one_line_if_storage_fails() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (found := storage_error(error)) is None:
            raise
        raise found from error
