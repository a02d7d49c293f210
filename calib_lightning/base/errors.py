"""Errors that the command line reports, and the pieces that their messages are made of."""

import difflib
import errno
import os
import re
import shlex
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM  # The exit status of a process that SIGTERM has stopped.


class UserError(ValueError):
    """Bad input or an impossible setting. The command line prints the message alone, with no traceback."""


class MissingTraining(UserError):
    """A run was asked for weights that it has not finished training, or no longer has."""


class Crash(RuntimeError):
    """A process of the job failed, through no fault in the settings."""

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(reason)
        self.traceback = traceback


def error_in_one_line(error: BaseException) -> str:
    """Return a library's error message on one line, fit to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return "; did you mean …?" with the choice that is closest to a mistyped `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word, choices, 1)
    return f"; did you mean {matches[0]}?" if matches else ""


@contextmanager
def expecting_of_user_code(expectation: str) -> Iterator[None]:
    """Wrap a first try of a user's own code, so that any failure becomes a `UserError` with the `expectation`."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{expectation}: {error_in_one_line(error):.400}") from error


def describe_value(value: object) -> str:
    """Return a value's dtype and shape, or else its type, for a message about what a user's code returned."""
    if (shape := getattr(value, "shape", None)) is not None:
        return f"{str(getattr(value, 'dtype', '')).removeprefix('torch.')} {list(shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def quote_names(names: Iterable[object], most: int = 12) -> str:
    """Return the names in quotes for a message, with an ellipsis in place of any beyond the first `most`."""
    quoted = [repr(str(name)) for name in islice(names, most + 1)]
    text = ", ".join(quoted[:most])
    return f"{text}, …" if len(quoted) > most else text


def format_override(key: str, value: object) -> str:
    """Return the override `key=value`, with the quotes that a shell and Hydra need for it to be pasted."""

    def quoted(text: str) -> str:
        # Hydra takes a plain word or a whole number as it is, but gives words such as `null` a meaning.
        if re.fullmatch(r"(?!(?:true|false|null|nan|inf)$)[a-z_*][\w.*]*|0|[1-9]\d*", text, re.ASCII | re.IGNORECASE):
            return text
        return '"' + text.replace('"', r"\"").replace("${", r"\${") + '"'

    def typed(value: object) -> str:
        if isinstance(value, str):
            return quoted(value)
        if isinstance(value, Mapping):  # A key takes no quotes, only backslashes.
            keys = (re.sub(r"[\\()\[\]{}:=, ]", r"\\\g<0>", name) for name in value)
            return (
                "{" + ",".join(f"{name}:{typed(item)}" for name, item in zip(keys, value.values(), strict=True)) + "}"
            )
        if isinstance(value, Sequence):
            return f"[{','.join(map(typed, value))}]"
        return str(value).lower()

    return shlex.quote(f"{key}={typed(value)}")


def format_path_override(key: str, path: Path | str) -> str:
    """Return the override `key=path`, quoted for a shell. A path in the working directory is made relative."""
    path = Path(path).absolute()
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return shlex.quote(f"{key}={path}")


def storage_error(error: BaseException | None, path: object = None) -> UserError | None:
    """Return a one-line error if the disk is to blame for `error` or for one that led to it, and else None.

    `path` is the file that was being written, if the caller knows it.
    """
    while error is not None and not isinstance(error, UserError):
        # Some libraries give the error's number only in its text.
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
    """Turn an error that the disk is to blame for into a `UserError`, and let any other pass."""
    try:
        yield
    except Exception as error:
        if (user_error := storage_error(error)) is None:
            raise
        raise user_error from error
