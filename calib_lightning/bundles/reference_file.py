"""reference.json: a bundle's statistics for monitoring."""

from pathlib import Path

from pydantic import ValidationError

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import Settings
from calib_lightning.bundles.tensors import TensorReader, TensorWriter
from calib_lightning.monitoring.reference import Reference
from calib_lightning.store.bundles import State, TensorFile
from calib_lightning.store.files import read_json, write_json

REFERENCE = "reference.json"


class _Index(Settings):
    predictor: str  # Its digest.
    files: list[TensorFile]
    state: State


def write_reference(bundle: Path, digest: str, reference: Reference, writer: TensorWriter) -> None:
    """For the predictor with this `digest`."""
    index = _Index(predictor=digest, state=writer.put(reference.state()), files=writer.finish())
    write_json(bundle / REFERENCE, "reference", index.model_dump())


def read_reference(bundle: Path, digest: str) -> Reference | None:
    """None if the bundle has none for the predictor with this `digest`."""
    if (index := _read_index(bundle)) is None or index.predictor != digest:
        return None
    try:
        state = TensorReader(bundle, index.files).get(index.state)
        # Format 1 has the mean probabilities in place of the labels' shares, and takes them for the prior too.
        return Reference.from_state({"validated.prior": state["validated.shares"]} | state)
    except KeyError as error:
        raise _damaged(bundle) from error


def reference_files(bundle: Path) -> list[str]:
    return index.files if (index := _read_index(bundle)) else []


def _read_index(bundle: Path) -> _Index | None:
    if not (path := bundle / REFERENCE).exists():
        return None
    try:
        return _Index.model_validate(read_json(path, "reference"))
    except (ValidationError, KeyError, AttributeError) as error:
        raise _damaged(bundle) from error


def _damaged(bundle: Path) -> UserError:
    return UserError(f"{bundle / REFERENCE} is cut short or damaged: copy the bundle again")
