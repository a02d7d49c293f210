"""Everything that a comparison shows: comparison.csv, tables/, figures/ and report.html."""

import re
from collections.abc import Iterator

import pandas as pd

from calib_lightning.analysis import (
    ArmGroup,
    Suite,
    comparison_table,
    group_runs,
    merge_warnings,
    score_group,
    split_into_suites,
)
from calib_lightning.base import OutputFolder, as_utf8, csv_bytes, log
from calib_lightning.report.comparison import (
    cost_table,
    describe_comparison,
    differences_figure,
    level_curves_figure,
    suite_tables,
)
from calib_lightning.report.figures import Gallery, figure_style, users_palette
from calib_lightning.report.page import Section, render_page
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.style import Styles
from calib_lightning.report.table_formats import as_csv, as_latex, as_markdown
from calib_lightning.report.tables import print_table
from calib_lightning.runs import RunFolder, SweepFolder, safe_file_name

_TABLE_FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
_DIFFERENCES_CAPTION = "Each predictor minus its baseline, with the 95% interval over images and seeds."
_CURVES_CAPTION = "The mean over seeds, in a band of one standard deviation."


def publish_comparison(runs: list[RunFolder], out: SweepFolder, settings: ReportSettings, warnings: list[str]) -> None:
    """Write the page, tables and figures that compare evaluated `runs`, and print the findings.

    `warnings` are shown on the page too. They are about the runs that could not be included.
    """
    groups = group_runs(runs, settings.baseline)
    warnings = list(warnings)
    gallery = Gallery(out.files, settings)
    styles = _make_styles(groups, settings)
    rows = []
    summary = []
    sections = {}  # By the name that their files start with.
    for number, group in enumerate(groups, 1):
        scores = score_group(group, settings.resamples)
        group_suites = list(split_into_suites(scores))
        rows.append(comparison_table(group, group_suites, scores))
        # Among several groups, text starts with its group's title, and a file's name with its number.
        lead = f"{group.title}: " if len(groups) > 1 else ""
        file_prefix = f"data{number}_" if len(groups) > 1 else ""
        summary += [lead + sentence for sentence in describe_comparison(group, group_suites)]
        warnings += [lead + warning for warning in _group_warnings(group, group_suites)]
        if settings.baseline and not group.chosen:
            warnings.append(f"{lead}{settings.baseline} was not tested on these images, so it is not the baseline here")
        if any(test.condition.attack != "none" for test in scores) and group_suites[-1].kind != "attacked":
            warnings.append(f"{lead}the runs share no white-box attack, so attacks are in comparison.csv alone")
        with figure_style(settings.style):
            for suite in group_suites:
                name = file_prefix + (safe_file_name(suite.name) if suite.kind == "shifted" else _slugify(suite.name))
                sections[name] = _suite_section(group, suite, group_suites[0], lead, name, gallery, styles)
        sections[f"{file_prefix}cost"] = Section(f"{lead}Cost", [cost_table(group)])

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
        print_table(section.tables[0])
    for sentence in summary:
        log.info("%s", sentence)
    for warning in warnings:
        log.warning("%s", warning)
    log.info("Report: %s", out.path / "report.html")


def _slugify(title: str) -> str:
    """Turn a title into lower-case words joined by underscores, for a file's name."""
    return "_".join(re.findall(r"\w+", title.lower().replace("∞", "inf").replace("images", "")))


def _make_styles(groups: list[ArmGroup], settings: ReportSettings) -> Styles:
    """Return one look for each arm, which it keeps in every group."""
    arms = {arm.label: arm for group in groups for arm in group.arms}
    recipes = {label: arm.recipe_label + arm.settings_label for label, arm in arms.items()}
    with figure_style(settings.style):
        return Styles({label: arm.info for label, arm in arms.items()}, recipes, users_palette())


def _suite_section(
    group: ArmGroup, suite: Suite, clean: Suite, lead: str, name: str, gallery: Gallery, styles: Styles
) -> Section:
    """Return the section on one suite. `lead` goes before its title, and `name` starts its figures' file names."""
    pictures = gallery.draw(
        f"{name}_differences", lambda: differences_figure(group, suite.mean(), styles), _DIFFERENCES_CAPTION
    )
    if any(suite.levels):
        pictures += gallery.draw(
            f"{name}_curves", lambda: level_curves_figure(suite, clean.mean(), styles), _CURVES_CAPTION
        )
    return Section(lead + suite.name[0].upper() + suite.name[1:], list(suite_tables(group, suite)), pictures)


def _export_tables(sections: dict[str, Section], files: OutputFolder) -> None:
    """Write every table to tables/ in each format, and remove those that only an earlier comparison had."""
    paths = []
    for name, section in sections.items():
        for index, table in enumerate(section.tables):
            # A section's first table has its name, and the others add the start of their titles.
            topic = re.split(",| on ", table.title)[0]
            stem = f"{name}_{_slugify(topic)}" if index else name
            for suffix, export in _TABLE_FORMATS.items():
                path = f"tables/{stem}.{suffix}"
                files.offer(path, as_utf8(export(table)))
                paths.append(path)
    files.remove_stale("tables", paths)


def _group_warnings(group: ArmGroup, group_suites: list[Suite]) -> Iterator[str]:
    """Yield warnings on what the group's means leave out, and then its runs' own warnings."""
    for suite in group_suites:
        scores, *_ = suite.tests.values()
        if absent := [arm.label for arm in group.arms if len(scores.get(arm, ())) < len(arm.seeds)]:
            yield f"the means on {suite.name} leave out runs that lack some of its conditions: of {', '.join(absent)}"
        if suite.left_out:
            yield f"the means on {suite.name} leave out {suite.left_out} conditions that only some runs have"
    labelled_warnings = (
        (arm.label, warning)
        for arm in group.arms
        for seed_run in arm.seeds.values()
        for warning in (*seed_run.run.records.about().warnings, *seed_run.info.warnings)
    )
    yield from merge_warnings(labelled_warnings, len(group.arms))
