"""sources.json: which stored images each set of records was made from, whatever frame a model saw them in."""

from dataclasses import dataclass, field

from calib_lightning.runs.records import Records

_SOURCES_FILE = "sources"


@dataclass(frozen=True)
class SetSources:
    """What a set of images was made from."""

    images: str  # A digest of the stored images, their labels and their shift. Their order and frame do not count.
    ids: list[int] = field(default_factory=list)  # Empty for a set that stands for the clean images, row by row.
    keys: list[int] = field(default_factory=list)  # For each of the ids, a number that it has in any run.


def read_sources(records: Records) -> dict[str, SetSources]:
    """Return the sources of the run's sets, by the `inputs` of their records."""
    return {inputs: SetSources(**fields) for inputs, fields in (records.read(_SOURCES_FILE) or {}).items()}


def write_sources(records: Records, sources: dict[str, SetSources]) -> None:
    records.write(_SOURCES_FILE, {inputs: vars(set_sources) for inputs, set_sources in sources.items()})
