"""The settings `score.*`."""

from typing import Literal

from calib_lightning.base import CalibratorName, Encoding, Name, OneOrMore, Settings, Share, UserPath, ZeroOrMore
from calib_lightning.tables import ReadOptions, ValueKind


class ScoreSettings(Settings):
    """How to read a file of predictions, where its headers leave doubt, and how to calibrate them."""

    values: ValueKind | Literal["auto"]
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
    group: Literal[False] | Name | None = None
    by_row: bool = False
    header: bool | None = None
    sheet: Name | None = None
    member_axis: Literal[0, 1, 2] | None = None
    encoding: Encoding | None = None

    @property
    def reading(self) -> ReadOptions:
        """The options for `read_table`."""
        headers = (self.label, self.predicted, self.confidence, self.id, self.group or None)
        return ReadOptions("score", headers, self.sheet, self.header, self.member_axis, encoding=self.encoding)
