"""`score.*`."""

from typing import Literal

from calib_lightning.base.settings import CalibratorName, Name, OneOrMore, Settings, Share, UserPath, ZeroOrMore
from calib_lightning.scoring.headers import Kind, is_known, key


class ScoreSettings(Settings):
    values: Kind | Literal["auto"]
    columns: OneOrMore[Name] | None
    label: Name | None
    predicted: Name | None
    confidence: Name | None
    id: Name | None
    classes: list[Name] | UserPath | None
    positive: Name | None
    calibration: Share
    calibrators: ZeroOrMore[CalibratorName]
    label_offset: int | None = None
    by_row: bool = False
    header: bool | None = None
    sheet: Name | None = None
    member_axis: Literal[0, 1, 2] | None = None

    def is_header(self, cell: str) -> bool:
        """Whether a cell is a column's name, which tells the header from a title above it."""
        given = (self.label, self.predicted, self.confidence, self.id)
        return is_known(cell) or key(cell) in {key(name) for name in given if name}
