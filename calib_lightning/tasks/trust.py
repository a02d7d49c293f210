"""Which stored runs may import the code that they name. A folder that someone sent could name any."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.base.targets import names_code, targets_in
from calib_lightning.runtime.console import log
from calib_lightning.tasks.invocation import composed

TO_PREDICT = ("model", "method")
_TO_TRAIN = (*TO_PREDICT, "optimizer", "scheduler", "training", "trainer")


def trust(config: dict[str, Any], groups: tuple[str, ...] = _TO_TRAIN) -> None:
    """Remembers, outside the run's folder, that this user has run these groups of its settings."""
    for group in (config[name] for name in groups if names_code(config.get(name))):
        with suppress(OSError):  # The user is then asked again.
            _mark(group).parent.mkdir(parents=True, exist_ok=True)
            _mark(group).touch()


def require_trust(config: dict[str, Any], run: Path, trains: bool = False) -> None:
    """Refuses a stored run's code, unless this user has run it with the same arguments or gives `trust_code=true`."""
    groups = [config.get(name) for name in (_TO_TRAIN if trains else TO_PREDICT)]
    unknown = [group for group in groups if names_code(group) and not _mark(group).exists()]
    if unknown and not composed("trust_code"):
        raise UserError(
            f"{run} would import and call {', '.join(dict.fromkeys(targets_in(unknown)))}, which you have not run "
            "here with its settings. If you trust its config.yaml, add trust_code=true"
        )
    trust(config, _TO_TRAIN if trains else TO_PREDICT)
    if targets := dict.fromkeys(targets_in(groups)):
        log.info("Importing %s, which %s names.", ", ".join(targets), run)


def _mark(group: object) -> Path:
    return platformdirs.user_state_path("calib_lightning") / "trusted" / digest(group)
