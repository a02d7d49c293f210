"""The work that each stage of a run took."""

from dataclasses import asdict

from calib_lightning.runtime import distributed
from calib_lightning.runtime.work import Work
from calib_lightning.store.records import Records


def read_timings(records: Records) -> dict[str, Work]:
    return {stage: Work(**work) for stage, work in (records.read("timings") or {}).items()}


def set_timing(records: Records, stage: str, work: Work) -> None:
    records.write("timings", (records.read("timings") or {}) | {stage: asdict(work)})


def add_timing(records: Records, stage: str, work: Work) -> None:
    """A stage that found everything done has passed no image, and adds nothing."""
    if work.images and distributed.is_first():
        set_timing(records, stage, read_timings(records).get(stage, Work()) + work)
