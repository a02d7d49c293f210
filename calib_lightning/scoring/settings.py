"""The settings `score.*`."""

import re
from typing import Literal

from calib_lightning.base import CalibratorName, Encoding, Name, OneOrMore, Settings, Share, UserPath, ZeroOrMore
from calib_lightning.tables import ReadOptions, ValueKind


class ScoreSettings(Settings):
    """How to read a file of predictions, where its headers leave doubt, and how to calibrate them."""

    values: ValueKind | Literal["auto"]
    columns: OneOrMore[Name] | None
    label: Name | OneOrMore[Name] | None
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
    blank: Literal[0, 1, "skip"] | None = None
    uncertain: Literal[0, 1, "skip"] | None = None

    @property
    def several_labels(self) -> list[str]:
        """The headers and globs of several 0/1 labels. It is empty if each row has one label."""
        if isinstance(self.label, list):
            return self.label
        return [self.label] if self.label and "*" in self.label else []

    @property
    def reading(self) -> ReadOptions:
        """The options for `read_table`."""
        labels = self.label if isinstance(self.label, list) else [self.label]
        headers = (*labels, self.predicted, self.confidence, self.id, self.group or None)
        return ReadOptions(
            "score", headers, self.sheet, self.header, self.member_axis, encoding=self.encoding, is_data=_names_an_image
        )


def _names_an_image(cell: str) -> bool:
    """Tell whether a cell is an image file's name, which shows that its row is no header."""
    return bool(re.fullmatch(r"[^\s,;|]+\.(png|jpe?g|tiff?|bmp|gif|webp|dcm)", cell, re.IGNORECASE))
