"""Messages and progress bars, on standard error."""

import io
import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from calib_lightning.base import distributed

log = logging.getLogger("calib_lightning")


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
    """Return a progress bar that appears once the work has taken a second, and redraws rarely in a log file."""
    interval = 0.1 if sys.stderr.isatty() else 30
    options.setdefault("disable", not distributed.is_first())
    return _Bar(items, desc=title, delay=1, mininterval=interval, maxinterval=60, dynamic_ncols=True, **options)


def show_messages() -> None:
    """Print the package's log. Only the command line calls this: a library leaves logging to its caller."""
    log.handlers = [_AboveBars()]
    log.setLevel(logging.INFO if distributed.is_first() else logging.ERROR)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Tables have signs, such as ∞, that not every locale has.


class _Bar(tqdm):
    """A progress bar that stays hidden until its delay has passed, even when a message is printed."""

    def refresh(self, *arguments: Any, **options: Any) -> None:
        # A message redraws every bar, also one that is not due yet, whose line tqdm would then never end.
        if not self.disable and self.format_dict["elapsed"] >= self.delay:
            self.delay = 0
            super().refresh(*arguments, **options)


class _AboveBars(logging.Handler):
    """A log handler that prints above the progress bars, and so does not break them."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
