"""A table's columns other than the true labels, sorted by what their headers say."""

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from calib_lightning.base import UserError, listed
from calib_lightning.scoring.classes import POLARITY, Labels, header_names, spellings_of
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import (
    ANSWER,
    CONFIDENCE,
    ID,
    ROW_NUMBER,
    TRUTH,
    Table,
    is_integer,
    is_summary,
    key,
    match_names,
    parse,
)


@dataclass(frozen=True)
class Columns:
    table: Table
    all: list[str]
    labels: Labels
    given: list[str]  # score.classes
    settings: ScoreSettings

    @cached_property
    def numeric(self) -> list[str]:
        return list(filter(self.table.is_numeric, self.all))

    @cached_property
    def named_as_classes(self) -> list[str]:
        """Those whose whole header is a label, or in `score.classes`."""
        places = match_names([*self.labels.distinct, *self.given], self.numeric)
        return [self.numeric[place] for place in sorted(set(places) - {-1})]

    @cached_property
    def plain(self) -> list[str]:
        """Those of numbers whose header is a class's name, or a word with no meaning for us."""
        known = {*ID, *ROW_NUMBER, *CONFIDENCE[0], *ANSWER[0], *TRUTH[0], key(self.settings.id or "")}
        named = set(self.named_as_classes)
        return [each for each in self.numeric if each in named or not (key(each) in known or parse(each).kind)]

    @cached_property
    def possible_classes(self) -> list[str]:
        """The plain ones, less those that are whole numbers or all alike, as a fold or a learning rate is."""

        def varies(column: str) -> bool:
            values = self.table.sample(column)
            return self.table.has_fractions(column) and (len(values) < 3 or np.nanmin(values) < np.nanmax(values))

        named = set(self.named_as_classes)
        return [each for each in self.plain if each in named or varies(each)]

    @cached_property
    def families(self) -> list[list[str]]:
        """Of several columns that share a stem, or that are headed by numbers."""
        stems: dict[str, list[str]] = {}
        for column in self.numeric:
            if (header := parse(column)).name and (header.stem or is_integer(column)):
                stems.setdefault(header.stem, []).append(column)
        return [family for each in stems.values() if len(family := self.without_summaries(each)) > 1]

    @cached_property
    def other_families(self) -> list[list[str]]:
        """Of those with a stem that we do not know, before a number or a class's name: `resnet_0, resnet_1`."""
        ends = {name.casefold() for name in (*self.labels.distinct, *self.given, *POLARITY) if not is_integer(name)}

        def stem(header: str) -> str:
            cuts = (cut for cut in range(len(header)) if header[cut:].casefold() in ends or header[cut:].isdecimal())
            return header[: next(cuts, 0)]

        stems = [each for each, count in Counter(map(stem, self.possible_classes)).items() if each and count > 1]
        return [[c for c in self.possible_classes if c.startswith(s) and not is_summary(c[len(s) :])] for s in stems]

    @cached_property
    def answer(self) -> str | None:
        if self.settings.predicted is not None:
            return self.table.named(self.settings.predicted, "score.predicted")
        return self.table.with_role(ANSWER, "score.predicted", (c for c in self.all if not self.table.has_fractions(c)))

    @cached_property
    def confidence(self) -> str | None:
        if self.settings.confidence is not None:
            return self.table.named(self.settings.confidence, "score.confidence")
        return self.table.with_role(CONFIDENCE, "score.confidence", self.all)

    def matching(self, patterns: list[str]) -> list[str]:
        """Those that `score.columns` names."""
        columns = []
        for pattern in patterns:
            found = [
                each for each in self.numeric if "*" in pattern and fnmatchcase(each.casefold(), pattern.casefold())
            ]
            found = self.without_summaries([each for each in found if key(each) not in (*ID, *ROW_NUMBER)])
            columns += found or [self.table.named(pattern, "score.columns")]
        if len(set(columns)) < len(columns) or not set(columns) <= set(self.all):
            raise UserError(f"score.columns takes a column twice, or that of the labels: {listed(columns)}")
        return columns

    def without_summaries(self, columns: list[str]) -> list[str]:
        """Less those such as `logit_max`, unless a class has that name."""
        classes = {key(name) for name in (*self.labels.distinct, *self.given)}
        names = {key(parse(each).name) for each in columns}
        classes |= {name for name, others in (("true", {"false"}), ("top1", {"top0", "top2"})) if names & others}
        return [
            each
            for each in columns
            if key(name := parse(each).name) in classes or not (parse(each).stem and is_summary(name))
        ]

    def share_named_by(self, columns: list[str]) -> float:
        """Of the classes, by these headers."""
        names = self.given or self.labels.distinct
        return max(float(np.mean(np.array(way) >= 0)) for way in spellings_of(names, header_names(columns, names)))
