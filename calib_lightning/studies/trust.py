"""Which stored runs may import the code that they name. A folder that someone sent could name any."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from calib_lightning.base import UserError, calls_in, digest, log, targets_in

_TO_PREDICT = ("model", "method")
_TO_TRAIN = (*_TO_PREDICT, "optimizer", "scheduler", "training", "trainer")


def trust(config: dict[str, Any], trains: bool) -> None:
    """Remembers, outside the run's folder, that this user has run its code, with these arguments."""
    for call in _calls(config, trains):
        with suppress(OSError):  # The user is then asked again.
            _mark(call).parent.mkdir(parents=True, exist_ok=True)
            _mark(call).touch()


def require_trust(config: dict[str, Any], run: Path, trust_code: bool, trains: bool = False) -> None:
    """Refuses a stored run's code, unless this user has run it with the same arguments or gives `trust_code=true`."""
    calls = _calls(config, trains)
    unknown = [call for call in calls if not _mark(call).exists()]
    if unknown and not trust_code:
        raise UserError(
            f"{run} would import and call {', '.join(dict.fromkeys(targets_in(unknown)))}, which you have not run "
            "here with its settings. If you trust its config.yaml, add trust_code=true"
        )
    trust(config, trains)
    if calls:
        log.info("Importing %s, which %s names.", ", ".join(dict.fromkeys(targets_in(calls))), run)


def _calls(config: dict[str, Any], trains: bool) -> list[Mapping[str, Any]]:
    return calls_in([config.get(group) for group in (_TO_TRAIN if trains else _TO_PREDICT)])


def _mark(call: Mapping[str, Any]) -> Path:
    return platformdirs.user_state_path("calib_lightning") / "trusted" / digest(call)
