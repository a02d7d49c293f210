"""The files that release 0.1 wrote into a folder. It kept no index of them, so they are known by other signs."""

import re
from collections.abc import Iterator
from pathlib import Path

from calib_lightning.base.hashing import digest

# How each of a run's files begins, in letters alone.
_BEGINNINGS = {
    "results.csv": "predictorshiftseverityattackepsilonthreatn",
    "corruptions.csv": "sourceconstantscorruptionpredictor",
    "ood.csv": "predictorshiftscorepositiveninnout",
    **dict.fromkeys(("selective.csv", "abstention.csv"), "predictorshiftseverityattackepsilonthreatstepssource"),
    "per_class.csv": "predictorshiftclassnaccuracynllece",
    "slices.csv": "predictorshiftcolumnvaluenaccuracynllece",
    "confusion.csv": "predictorshiftclasspredictednsharesharelow",
    **dict.fromkeys(("mistakes.csv", "label_errors.csv"), "predictorshiftrowpathlabelpredictedconfidence"),
    "summary.json": "madebycaliblightning",
    "timings.csv": "stagesecondsimagesimagespersecond",
    "report.html": "doctypehtmlhtmllangenheadmetacharsetutfmetanameviewport"
    "contentwidthdevicewidthinitialscalelinkreliconhrefdata",
}
_UNFILLED = re.compile(rb"path,label\n(.+,\n)*")


def earlier_outputs(folder: Path) -> list[str]:
    return [name for name in _candidates(folder) if (folder / name).is_file()]


def _candidates(folder: Path) -> Iterator[str]:
    def content(name: str, size: int = -1) -> bytes:
        if not (path := folder / name).is_file():
            return b""
        with path.open("rb") as file:
            return file.read(size)

    for subfolder in ("figures", "tables"):
        listed = content(f"{subfolder}/.drawn").decode(errors="replace").splitlines()
        yield from (f"{subfolder}/{name}" for name in listed if Path(name).name == name)
    if content("records/about.json", 1):
        for name, beginning in _BEGINNINGS.items():
            if re.sub(rb"[^a-z]", b"", content(name, 400)).startswith(beginning.encode()):
                yield name
        if digest(content("splits.csv")).encode() in content("records/splits.json"):
            yield "splits.csv"
    if content(".comparison.json", 1):
        yield from ("report.html", "comparison.csv")
    if b'"made_by": "task=monitor"' in content("monitor.json", 100):
        yield from ("monitor.json", "report.html")
        if _UNFILLED.fullmatch(content("to_label.csv")):
            yield "to_label.csv"
    if b'"panelBankConfig"' in content("dashboard.json"):
        yield "dashboard.json"
