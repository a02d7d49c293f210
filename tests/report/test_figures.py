import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, info
from matplotlib.text import Text

from calib_lightning.metrics import bin_reliability
from calib_lightning.report import figures as gallery
from calib_lightning.report import figures as rendering
from calib_lightning.report.figures import figure_style
from calib_lightning.report.reliability import classic_diagram, modified_diagram
from calib_lightning.report.style import Styles

NAMES = ["sgd", "swa", "swag_diag", "swag", "swagbm", "swagbm+temperature", "swagbm_5+temperature", "swagbm_5_every_25"]
NAMES += ["swagbm_every_epoch+vector", *(f"swagbm_{size}" for size in (1, 5, 10, 20))]
STYLES = Styles({name: info(name) for name in NAMES})


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.parametrize(("right", "verdict"), [(60, "overconfident by 0.30"), (95, "underconfident by 0.050")])
def test_the_diagrams_say_which_way_a_model_errs(right, verdict):
    curve = bin_reliability(np.full(100, 0.9), np.arange(100) < right)
    classic = classic_diagram({"swag": curve}, STYLES)
    assert f"swag\n{verdict}, n = 100" in texts(classic)
    assert "100" in texts(classic.axes[1])
    assert classic.axes[0].lines[-1].get_xydata()[0] == pytest.approx([0.9, right / 100])
    modified = modified_diagram({"Clean": {"swag": curve}}, STYLES)
    assert modified.axes[0].lines[-1].get_xydata()[0] == pytest.approx([0.9, 0.9 - right / 100])


def test_a_confidence_of_one_stays_inside_the_logit_axis():
    axes = modified_diagram({"Clean": {"sgd": bin_reliability(np.ones(10), np.arange(10) < 7, True)}}, STYLES).axes[0]
    assert axes.get_xlim()[0] < axes.lines[-1].get_xdata()[0] < axes.get_xlim()[1] < 1


def test_a_method_keeps_its_colour():
    colour, look = STYLES.colour, STYLES.look
    assert len({colour(name) for name in ("sgd", "swa", "swag_diag", "swag", "swagbm")}) == 5
    assert colour("swagbm") == colour("swagbm+temperature") == colour("swagbm_5+temperature")
    assert colour("swagbm") == colour("swagbm_5_every_25") == colour("swagbm_every_epoch+vector")
    assert len({look(f"swagbm_{size}")["marker"] for size in (1, 5, 10, 20)}) == 4


def test_figures_are_drawn_again_only_if_what_they_show_has_changed(calib, monkeypatch):
    drawn = []

    def render_all(figures, formats):
        drawn.append(len(figures))
        return [dict.fromkeys(formats, repr(texts(figure)).encode()) for figure in figures]

    def files(*settings):
        calib(*settings, "report.resamples=0", figures=True)
        return {path.name: path.read_bytes() for path in Path("run/figures").glob("[!.]*")}

    monkeypatch.setattr(gallery, "render_all", render_all)
    first, again = (
        files(*TINY, "method=sgd", "data.holdout=0.3", "report.formats=[png,pdf]", "out=run"),
        ["task=report", "runs=run"],
    )
    assert files(*again) == first  # The folder keeps the formats that it has.
    Path("run/figures/metrics.pdf").write_text("edited")
    assert files(*again) == first | {"metrics.pdf": b"edited"}
    Path("run/figures/metrics.pdf").unlink()
    reused = files(*again, "abstention.set_coverage=0.5")
    shutil.rmtree("run/figures")
    assert files(*again, "abstention.set_coverage=0.5", "report.formats=[png,pdf]") == reused
    files(*again, "report.style=ggplot")
    files("task=evaluate", "run=run", "data.limit_test=50", "report.style=ggplot")
    assert drawn == [every := len(first) // 2, 0, 1, 2, every, every, every]


def test_workers_render_what_one_process_does(monkeypatch):
    curve = bin_reliability(np.full(100, 0.9), np.arange(100) < 60)
    monkeypatch.setattr(rendering, "_FOR_A_WORKER", 1)
    monkeypatch.setattr(rendering.multiprocessing, "parent_process", lambda: None)

    def rendered(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        with figure_style(["ggplot"]):
            figures = [modified_diagram({"$a_b": {name: curve}}, STYLES) for name in NAMES[:2]]
            return list(rendering.render_all(figures, ["png", "pdf"]))

    assert rendered("2") == rendered("1")
