"""The settings that `logger=` chooses between."""

from typing import Annotated, Literal

from pydantic import Field

from calib_lightning.base import Name, Settings, ZeroOrMore


class CsvLoggerSettings(Settings):
    """The settings of `logger=csv`, which sends nothing anywhere."""

    name: Literal["csv"]


class WandbLoggerSettings(Settings):
    """The settings of `logger=wandb`."""

    name: Literal["wandb"]
    project: Annotated[Name, Field(pattern=r"^[^/\\#?%:]{1,128}$")]
    entity: Name | None
    group: Name | None
    tags: ZeroOrMore[Annotated[Name, Field(min_length=1, max_length=64)]]
    bundles: bool
    images: bool = False


LoggerSettings = Annotated[CsvLoggerSettings | WandbLoggerSettings, Field(discriminator="name")]
