"""What a user's settings say about how to read a table."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from calib_lightning.tables.headers import is_known, key


@dataclass(frozen=True)
class ReadOptions:
    group: str  # Of the settings that messages name.
    columns: Collection[str | None]  # The headers that the user has named.
    sheet: str | None = None
    header: bool | None = None  # Whether a first line of numbers is one.
    member_axis: int | None = None
    as_text: bool = False  # Whether delimited cells stay as they are typed, as the file name 007 must.
    encoding: str | None = None
    is_data: Callable[[str], bool] = lambda _: False  # Whether a cell, such as a file's name, cannot be a header's.

    def is_header(self, cell: str) -> bool:
        """Whether a cell is a column's name, which tells the header from a title above it."""
        return is_known(cell) or key(cell) in {key(name) for name in self.columns if name}
