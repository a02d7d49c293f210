"""From figures to the bytes of their files, on every core."""

import io
import multiprocessing
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from joblib import Parallel, cpu_count, delayed
from matplotlib import font_manager
from matplotlib.figure import Figure

from calib_lightning.runtime import distributed

_UNDATED: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_FOR_A_WORKER, _MOST_WORKERS = 4, 8  # With fewer figures, it would not repay its start.


def current_style() -> dict[str, Any]:
    return {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if not key.startswith("backend")}


def render_all(figures: Sequence[Figure], formats: Sequence[str]) -> Iterator[dict[str, bytes]]:
    """Each figure's files by format, in order and in the current style."""
    workers = min(_MOST_WORKERS, distributed.threads_or(cpu_count()), len(figures) // _FOR_A_WORKER)
    if workers < 2 or multiprocessing.parent_process():  # The other jobs of a sweep have the other cores.
        return (_rendered(figure, formats) for figure in figures)
    look = current_style(), font_manager.fontManager.ttflist
    return Parallel(workers, return_as="generator", pre_dispatch="all", batch_size=1, max_nbytes=None)(
        delayed(_rendered_like)(figure, formats, *look) for figure in figures
    )


def _rendered_like(figure: Figure, formats: Sequence[str], style: dict[Any, Any], fonts: list[Any]) -> dict[str, bytes]:
    font_manager.fontManager.ttflist = fonts
    with matplotlib.rc_context(style):
        return _rendered(figure, formats)


def _rendered(figure: Figure, formats: Sequence[str]) -> dict[str, bytes]:
    """The layout is found once. With any engine left on it, even a dummy, each file would be drawn twice."""
    if isinstance(dpi := matplotlib.rcParams["savefig.dpi"], int | float):
        figure.set_dpi(dpi)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
        files = {kind: io.BytesIO() for kind in formats}
        for kind, file in files.items():
            figure.savefig(file, format=kind, metadata=_UNDATED.get(kind))
    return {kind: file.getvalue() for kind, file in files.items()}
