"""Everything that a comparison shows: comparison.csv, tables/, figures/ and report.html."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress

import numpy as np
import pandas as pd

from calib_lightning.analysis import (
    ArmGroup,
    ArmScores,
    Scorer,
    Suite,
    Test,
    choose_metrics,
    comparison_table,
    group_runs,
    merge_warnings,
    split_into_suites,
)
from calib_lightning.base import OutputFolder, UserError, as_utf8, csv_bytes, log, quote_names
from calib_lightning.report.boxes import BOXES_CAPTION
from calib_lightning.report.comparison import cost_table, describe_comparison
from calib_lightning.report.comparison_figures import boxes_figure, differences_figure, level_curves_figure
from calib_lightning.report.comparison_tables import ComparisonTables
from calib_lightning.report.figures import Gallery, figure_style, users_palette
from calib_lightning.report.page import Picture, Section, render_page
from calib_lightning.report.settings import ReportSettings, TableLayout
from calib_lightning.report.style import Styles
from calib_lightning.report.table_formats import as_csv, as_latex, as_latex_document, as_markdown
from calib_lightning.report.tables import Table, print_table
from calib_lightning.runs import RunFolder, SweepFolder, read_sources, safe_file_name

_TABLE_FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
_DIFFERENCES_CAPTION = "Each predictor minus its baseline, with the 95% interval over images and seeds."
_CURVES_CAPTION = (
    "The mean over seeds, in its 95% interval over images and seeds. All points of a curve have the same seeds and "
    "{:,} images."
)


def publish_comparison(runs: list[RunFolder], out: SweepFolder, settings: ReportSettings, warnings: list[str]) -> None:
    """Write the page, tables and figures that compare evaluated `runs`, and print the findings.

    `warnings` are shown on the page too. They are about the runs that could not be included.
    """
    metrics = choose_metrics(runs, settings.metrics)
    for name, layout in settings.tables.items():
        if unknown := [metric for metric in layout.metrics or () if metric not in metrics]:
            raise UserError(f"report.tables.{name} shows {unknown[0]}: add that to report.metrics")
    groups = group_runs(runs, settings.baseline, settings.predictors)
    warnings = list(warnings)
    gallery = Gallery(out.files, settings, usual_formats=("png", "pdf"))
    styles = _make_styles(groups, settings)
    rows = []
    summary = []
    sections = {}  # By the name that their files start with.
    has_unmatched = len(groups) > 1
    for number, group in enumerate(groups, 1):
        scorer = Scorer(group, settings.resamples, metrics)
        scores = scorer.labelled_tests() | scorer.outlier_tests()
        suites = list(split_into_suites(scores))
        rows.append(comparison_table(group, suites, scores, settings.correction))
        # Among several groups, text starts with its group's title, and a file's name with its number.
        lead = f"{group.title}: " if len(groups) > 1 else ""
        file_prefix = f"data{number}_" if len(groups) > 1 else ""
        page_part = _GroupSections(ComparisonTables(group, settings), scorer, scores, suites, gallery, styles)
        summary += [lead + sentence for sentence in describe_comparison(group, suites, settings)]
        warnings += [lead + warning for warning in (*page_part.warnings(), *_warnings_of_runs(group))]
        has_unmatched |= any(suite.left_out for suite in suites)
        with figure_style(settings.style):
            for name, section in page_part.sections(file_prefix):
                sections[name] = replace(section, title=lead + section.title)
    if has_unmatched and (earlier := [run.path.name for run in runs if not read_sources(run.records)]):
        warnings.append(
            f"{quote_names(earlier, 3)}: an earlier release did not store what their images were made from, so some "
            "may be the same as other runs' and not be paired. task=evaluate run=… stores that"
        )

    out.files.write("comparison.csv", csv_bytes(pd.concat(rows)))
    _export_tables(sections, out.files)
    with figure_style(settings.style):
        gallery.finish()
    page = render_page(
        styles,
        out.path,
        title=f"Comparison of {len(runs)} {'runs' if len(runs) > 1 else 'run'}",
        subtitle="; ".join(group.title for group in groups)
        + ". Every table is also in tables/, as CSV, Markdown and LaTeX.",
        summary=summary,
        warnings=warnings,
        sections=sections.values(),
        runs=[(run.path.name, out.link_to(run.report)) for run in runs],
    )
    out.files.write("report.html", as_utf8(page))
    for section in sections.values():
        if section.tables[0].header[0] == "Predictor":  # With predictors across, it is too wide for a terminal.
            print_table(section.tables[0])
    for sentence in summary:
        log.info("%s", sentence)
    for warning in warnings:
        log.warning("%s", warning)
    log.info("Report: %s", out.path / "report.html")


def _slugify(title: str) -> str:
    """Turn a title into lower-case words joined by underscores, for a file's name."""
    return "_".join(re.findall(r"\w+", title.lower().replace("∞", "inf").replace("images", "")))


def _file_name(suite: Suite) -> str:
    """Return what a suite's files start with. Users' names that differ must give different ones."""
    if suite.kind == "outliers":
        return safe_file_name(suite.first_test.condition.shift)
    return safe_file_name(suite.name) if suite.kind == "shifted" else _slugify(suite.name)


def _make_styles(groups: list[ArmGroup], settings: ReportSettings) -> Styles:
    """Return one look for each arm, which it keeps in every group."""
    arms = {arm.label: arm for group in groups for arm in group.arms}
    recipes = {label: arm.recipe_label + arm.settings_label for label, arm in arms.items()}
    with figure_style(settings.style):
        return Styles({label: arm.info for label, arm in arms.items()}, recipes, users_palette())


@dataclass(frozen=True)
class _GroupSections:
    """The part of the page on one group of arms."""

    tables: ComparisonTables
    scorer: Scorer
    scores: dict[Test, ArmScores]
    suites: list[Suite]
    gallery: Gallery
    styles: Styles

    def sections(self, prefix: str) -> Iterator[tuple[str, Section]]:
        """Yield each section with the name that its files start with: the user's tables, the suites, and the cost."""
        for name, layout in self.tables.settings.tables.items():
            if tables := list(self._chosen_tables(name, layout)):
                yield f"{prefix}table_{safe_file_name(name)}", Section(name, tables)
        for subject in dict.fromkeys(suite.subject for suite in self.suites):
            suites = [suite for suite in self.suites if suite.subject == subject]
            name = prefix + _file_name(suites[0])
            tables = [table for suite in suites for table in self.tables.of_suite(suite)]
            pictures = [picture for suite in suites for picture in self._pictures(suite, name)]
            yield name, Section(subject[0].upper() + subject[1:], tables, pictures)
        if attacks := self._single_attacks():
            tables = list(self.tables.for_each_metric(["attack", "budget"], attacks, "by attack"))
            if tables:
                yield f"{prefix}attacks", Section("Each attack", tables)
        yield f"{prefix}cost", Section("Cost", [cost_table(self.tables.group)])

    def warnings(self) -> Iterator[str]:
        """Yield warnings on what the means and the tables leave out."""
        group = self.tables.group
        settings = self.tables.settings
        for suite in self.suites:
            scores = suite.tests[suite.first_test]
            absent = [arm.label for arm in group.arms if len(scores.get(arm, ())) < len(arm.seeds)]
            if absent and suite.kind != "outliers":  # Not every predictor has every score.
                lacking = ", ".join(absent)
                yield f"the means on {suite.name} leave out runs that lack some of its conditions: of {lacking}"
            if suite.left_out:
                yield (
                    f"the means on {suite.subject} leave out {suite.left_out} conditions that only some runs have, "
                    "or that are of other images, as under another limit"
                )
        if settings.resamples > 1 and (metrics := _metrics_without_resamples(self.suites[0])):
            yield (
                f"some differences in {', '.join(metrics)} have no interval: measure it again with resamples, "
                "and with the same groups of images in every run"
            )
        if settings.baseline and not group.chosen:
            yield f"{settings.baseline} was not tested on these images, so it is not the baseline here"
        if self._single_attacks() and all(suite.kind != "attacked" for suite in self.suites):
            yield "the runs share no white-box attack, so there is no worst case over attacks"
        for name, layout in settings.tables.items():
            if not self._tests_of(layout):
                yield f"report.tables.{name} is left out: no run was tested on such {layout.images} images"

    def _single_attacks(self) -> dict[Test, ArmScores]:
        attacks = (test for test in self.scores if test.condition.threat not in ("none", "worst"))
        return {test: self.scores[test] for test in sorted(attacks, key=lambda test: test.condition)}

    def _tests_of(self, layout: TableLayout) -> dict[str, dict[Test, ArmScores]]:
        """Return the tests that a layout is about, by the name of their suite."""
        if "attack" in (*layout.rows, *layout.columns):
            parts = {"attacked images": self._single_attacks()}
        else:
            parts = {suite.name: suite.tests for suite in self.suites if suite.kind == layout.images}
        if severities := layout.severities:
            parts = {
                name: {test: scores for test, scores in tests.items() if test.condition.severity in severities}
                for name, tests in parts.items()
            }
        return {name: tests for name, tests in parts.items() if tests}

    def _chosen_tables(self, name: str, layout: TableLayout) -> Iterator[Table]:
        """Yield one of `report.tables`, once for each suite of the images that it is about."""
        parts = self._tests_of(layout)
        for subject, tests in parts.items():
            title = layout.caption.removesuffix(".") or name
            yield self.tables.laid_out(layout, tests, f"{title}, on {subject}" if len(parts) > 1 else title)

    def _pictures(self, suite: Suite, name: str) -> list[Picture]:
        """Return the suite's figures, whose files start with `name`."""
        caption = _DIFFERENCES_CAPTION
        if score := suite.first_test.score:
            name += f"_{safe_file_name(score)}"
            caption = f"By {score}. {caption}"
        differences = partial(differences_figure, self.tables.group, suite, self.styles, self.tables.settings)
        pictures = self.gallery.draw(f"{name}_differences", differences, caption)
        if any(suite.levels):
            balanced = suite.balanced()
            clean = cache(lambda: self.scorer.clean_part(balanced.first_test, balanced.mean()))
            caption = _CURVES_CAPTION.format(balanced.first_test.n)
            if len(balanced.tests) < len(suite.tests):
                caption += f" They are over the corruptions that have each severity: {', '.join(balanced.shifts)}."
            pictures += self.gallery.draw(
                f"{name}_curves", lambda: level_curves_figure(balanced, clean(), self.styles), caption
            )
            if len(balanced.shifts) > 1:
                caption = f"{BOXES_CAPTION.format(len(balanced.shifts))} Seeds are averaged first."
                pictures += self.gallery.draw(
                    f"{name}_boxes", lambda: boxes_figure(balanced, clean(), self.styles), caption
                )
        return pictures


def _metrics_without_resamples(suite: Suite) -> list[str]:
    """Return the metrics that some run has a value of, and no resamples."""
    values = np.stack([seed_scores for seeds in suite.mean().values() for seed_scores in seeds.values()])
    is_lacking = np.isfinite(values[..., 0]) & np.isnan(values[..., 1:]).all(axis=-1)  # [runs, metrics]
    return list(compress(suite.first_test.metrics, is_lacking.any(axis=0)))


def _export_tables(sections: dict[str, Section], files: OutputFolder) -> None:
    """Write every table to tables/ in each format, and remove those that only an earlier comparison had."""
    tables: dict[str, Table] = {}  # By the name of their files, which is their label too.
    for name, section in sections.items():
        for table in section.tables:
            # A section's first table has its name. The others add their titles, but for the images that all are on.
            topic = re.sub(r"\b[Oo]n (outliers \S+|.*)", "", table.title, count=1)
            stems = (name, f"{name}_{_slugify(topic)[:80]}", f"{name}_{len(tables)}")
            stem = next(stem for stem in stems if stem not in tables)
            tables[stem] = replace(table, label=stem)
    contents = {
        f"tables/{stem}.{suffix}": export(table)
        for stem, table in tables.items()
        for suffix, export in _TABLE_FORMATS.items()
    }
    contents["tables/all.tex"] = as_latex_document(tables.values())
    for path, text in contents.items():
        files.offer(path, as_utf8(text))
    files.remove_stale("tables", contents)


def _warnings_of_runs(group: ArmGroup) -> Iterator[str]:
    """Yield the warnings that the group's runs have of their own."""
    labelled_warnings = (
        (arm.label, warning)
        for arm in group.arms
        for seed_run in arm.seeds.values()
        for warning in (*seed_run.run.records.about().warnings, *seed_run.info.warnings)
    )
    yield from merge_warnings(labelled_warnings, len(group.arms))
