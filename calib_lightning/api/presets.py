"""The command line's defaults and options, read from `conf/` with no Hydra."""

from collections.abc import Sequence
from typing import Any

import yaml

from calib_lightning.base.errors import UserError
from calib_lightning.base.presets import CONF


def preset(group: str, options: str | Sequence[str] = ()) -> dict[str, Any]:
    """What `group=[options]` gives on the command line."""
    values = yaml.safe_load(CONF.joinpath("config.yaml").read_bytes()).get(group, {})
    for option in [options] if isinstance(options, str) else options:
        known = {path.name.removesuffix(".yaml"): path for path in CONF.joinpath(group).iterdir()}
        if option not in known:
            raise UserError(f"{group}={option!r} is not one of {', '.join(sorted(known))}")
        values |= yaml.safe_load(known[option].read_bytes())
    return values
