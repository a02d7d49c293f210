"""Keeping this machine's folders out of what leaves it."""

import re

# The folders of an absolute path. A fraction such as 8/255 and a web address have a character before the slash.
_FOLDERS = re.compile(
    r"""(?:^|(?<=[\s=:'"(\[,]))(?:/|[A-Za-z]:\\)(?![\s/])(?:[^/\\\s'",]+(?: [^/\\\s'",=]+){0,2}[/\\])+"""
)


def shorten_paths(text: str) -> str:
    """Returns the text with each absolute path cut down to its last part, as in `…/labels.csv`."""
    return _FOLDERS.sub("…/", text)
