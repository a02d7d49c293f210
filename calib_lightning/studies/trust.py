"""Which stored runs may import the code that they name. A folder that someone sent could name any."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from calib_lightning.base import UserError, digest, log, target_configs_in, targets_in

# The groups of settings whose code is imported in order to predict, and in order to train.
_GROUPS_TO_PREDICT = ("data", "model", "method", "ood", "scores", "metrics")
_GROUPS_TO_TRAIN = (*_GROUPS_TO_PREDICT, "optimizer", "scheduler", "training", "trainer")


def remember_trusted_code(config: dict[str, Any], trains: bool) -> None:
    """Remember, outside the run's folder, that this user has run the config's code with these arguments."""
    for call in _calls(config, trains):
        with suppress(OSError):  # The user is then asked again.
            _marker_file(call).parent.mkdir(parents=True, exist_ok=True)
            _marker_file(call).touch()


def require_trust(config: dict[str, Any], run: Path, trust_code: bool, trains: bool = False) -> None:
    """Refuse a stored run's code, unless this user has run it with the same arguments or gives `trust_code=true`."""
    calls = _calls(config, trains)
    untrusted = [call for call in calls if not _marker_file(call).exists()]
    if untrusted and not trust_code:
        raise UserError(
            f"{run} would import and call {', '.join(dict.fromkeys(targets_in(untrusted)))}, which you have not run "
            "here with its settings. If you trust its config.yaml, add trust_code=true"
        )
    remember_trusted_code(config, trains)
    if calls:
        log.info("Importing %s, which %s names.", ", ".join(dict.fromkeys(targets_in(calls))), run)


def _calls(config: dict[str, Any], trains: bool) -> list[Mapping[str, Any]]:
    """Return each `_target_`, with its arguments, that a task on this config would call."""
    return target_configs_in([config.get(group) for group in (_GROUPS_TO_TRAIN if trains else _GROUPS_TO_PREDICT)])


def _marker_file(call: Mapping[str, Any]) -> Path:
    """Return the file whose existence says that this user trusts the call."""
    return platformdirs.user_state_path("calib_lightning") / "trusted" / digest(call)
