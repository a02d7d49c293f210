"""A table's columns other than the true labels, sorted by what their headers say."""

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from calib_lightning.base import UserError, quote_names
from calib_lightning.scoring.classes import POLARITY, Labels, header_names, ways_to_match
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import (
    ANSWER_HEADERS,
    CONFIDENCE_HEADERS,
    ID_HEADERS,
    ROW_NUMBER_HEADERS,
    TRUTH_HEADERS,
    Table,
    header_key,
    is_integer,
    is_row_summary,
    match_names,
    parse_header,
)


@dataclass(frozen=True)
class Columns:
    """The columns that may hold predictions. Each property picks those of one kind."""

    table: Table
    all: list[str]  # The headers, but for those of the true labels and the groups.
    labels: Labels
    given: list[str]  # The classes that `score.classes` lists.
    settings: ScoreSettings

    @cached_property
    def numeric(self) -> list[str]:
        return [column for column in self.all if self.table.is_numeric(column)]

    @cached_property
    def named_as_classes(self) -> list[str]:
        """The numeric columns whose whole header is a label, or in `score.classes`."""
        places = match_names([*self.labels.distinct, *self.given], self.numeric)
        return [self.numeric[place] for place in sorted(set(places) - {-1})]

    @cached_property
    def plain(self) -> list[str]:
        """The numeric columns whose header is a class's name, or a word with no meaning for us."""
        reserved = {
            *ID_HEADERS,
            *ROW_NUMBER_HEADERS,
            *CONFIDENCE_HEADERS[0],
            *ANSWER_HEADERS[0],
            *TRUTH_HEADERS[0],
            header_key(self.settings.id or ""),
        }
        named = set(self.named_as_classes)
        return [
            column
            for column in self.numeric
            if column in named or not (header_key(column) in reserved or parse_header(column).kind)
        ]

    @cached_property
    def possible_classes(self) -> list[str]:
        """The plain columns, less those that are whole numbers or all alike, as a fold or a learning rate is."""

        def varies(column: str) -> bool:
            values = self.table.sample(column)
            return self.table.has_fractions(column) and (len(values) < 3 or np.nanmin(values) < np.nanmax(values))

        named = set(self.named_as_classes)
        return [column for column in self.plain if column in named or varies(column)]

    @cached_property
    def families(self) -> list[list[str]]:
        """The sets of several numeric columns that share a stem, as `prob_cat, prob_dog`, or are headed by numbers."""
        by_stem: dict[str, list[str]] = {}
        for column in self.numeric:
            header = parse_header(column)
            if header.name and (header.stem or is_integer(column)):
                by_stem.setdefault(header.stem, []).append(column)
        families = [self.without_summaries(columns) for columns in by_stem.values()]
        return [family for family in families if len(family) > 1]

    @cached_property
    def other_families(self) -> list[list[str]]:
        """The sets of columns that share an unknown stem before a number or a class's name: `resnet_0, resnet_1`."""
        names = (*self.labels.distinct, *self.given, *POLARITY)
        endings = {name.casefold() for name in names if not is_integer(name)}

        def stem_of(header: str) -> str:
            for cut in range(len(header)):
                if header[cut:].casefold() in endings or header[cut:].isdecimal():
                    return header[:cut]
            return ""

        def family_of(stem: str) -> list[str]:
            columns = [column for column in self.possible_classes if column.startswith(stem)]
            return [column for column in columns if not is_row_summary(column.removeprefix(stem))]

        stem_counts = Counter(stem_of(column) for column in self.possible_classes)
        return [family_of(stem) for stem, count in stem_counts.items() if stem and count > 1]

    @cached_property
    def answer(self) -> str | None:
        """The column of each row's predicted class, if there is one."""
        if self.settings.predicted is not None:
            return self.table.named(self.settings.predicted, "score.predicted")
        without_fractions = [column for column in self.all if not self.table.has_fractions(column)]
        return self.table.with_role(ANSWER_HEADERS, "score.predicted", without_fractions)

    @cached_property
    def confidence(self) -> str | None:
        """The column of the predicted class's probability, if there is one."""
        if self.settings.confidence is not None:
            return self.table.named(self.settings.confidence, "score.confidence")
        return self.table.with_role(CONFIDENCE_HEADERS, "score.confidence", self.all)

    def matching(self, patterns: list[str]) -> list[str]:
        """Return the columns that the `patterns` of `score.columns` name. Each is a header, or a glob with `*`."""
        columns = []
        for pattern in patterns:
            matches = [
                column
                for column in self.numeric
                if "*" in pattern and fnmatchcase(column.casefold(), pattern.casefold())
            ]
            matches = self.without_summaries(
                [column for column in matches if header_key(column) not in (*ID_HEADERS, *ROW_NUMBER_HEADERS)]
            )
            columns += matches or [self.table.named(pattern, "score.columns")]
        if len(set(columns)) < len(columns) or not set(columns) <= set(self.all):
            raise UserError(f"score.columns takes a column twice, or that of the labels: {quote_names(columns)}")
        return columns

    def without_summaries(self, columns: list[str]) -> list[str]:
        """Return the columns less those about the whole row, such as `logit_max`, unless a class has that name."""
        class_keys = {header_key(name) for name in (*self.labels.distinct, *self.given)}
        header_keys = {header_key(parse_header(column).name) for column in columns}
        # Beside `prob_false`, `prob_true` is about a class. So is `prob_top1` in a ranking.
        if "false" in header_keys:
            class_keys.add("true")
        if header_keys & {"top0", "top2"}:
            class_keys.add("top1")

        def is_about_row(column: str) -> bool:
            header = parse_header(column)
            return bool(header.stem) and is_row_summary(header.name) and header_key(header.name) not in class_keys

        return [column for column in columns if not is_about_row(column)]

    def share_named_by(self, columns: list[str]) -> float:
        """Return the share of the classes that these headers name."""
        names = self.given or self.labels.distinct
        return max(
            float(np.mean(np.array(places) >= 0)) for places in ways_to_match(names, header_names(columns, names))
        )
