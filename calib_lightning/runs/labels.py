"""A run with several 0/1 labels. Each is a two-class problem, with records of its own under records/labels/."""

from calib_lightning.base import digest
from calib_lightning.runs.records import Records

MEAN_LABEL = "mean"  # In the column `label` of results.csv, for the row that averages the labels.


def records_of_label(records: Records, name: str) -> Records:
    """Return one label's records, within those of the whole run."""
    return Records(records.path / "labels" / digest(name))


def register_labels(records: Records, names: list[str]) -> None:
    records.write("labels", names)


def records_by_label(records: Records) -> dict[str, Records]:
    """Return each label's records by its name. A run with one label for each image has none."""
    return {name: records_of_label(records, name) for name in records.read("labels") or []}
