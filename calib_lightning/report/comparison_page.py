"""Everything that a comparison shows: comparison.csv, tables/, figures/ and report.html."""

import re
from collections.abc import Iterator

import pandas as pd

from calib_lightning.analysis import Group, Suite, all_rows, each_once, group_runs, score_group, suites
from calib_lightning.base import OutputFolder, as_utf8, csv_bytes, log
from calib_lightning.report.comparison import cost_table, curves_figure, differences_figure, findings, suite_tables
from calib_lightning.report.figures import Gallery, figure_style, users_palette
from calib_lightning.report.page import Section, render
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import as_csv, as_latex, as_markdown, print_table
from calib_lightning.runs import RunFolder, SweepFolder, file_name

_EXPORTS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
_DIFFERENCES = "Each predictor minus its baseline, with the 95% interval over images and seeds."
_CURVES = "The mean over seeds, in a band of one standard deviation."


def compare(runs: list[RunFolder], out: SweepFolder, settings: ReportSettings, warnings: list[str]) -> None:
    """`runs` are evaluated studies. `warnings` are about the others."""
    groups, warnings = group_runs(runs, settings.baseline), list(warnings)
    gallery, styles = Gallery(out.files, settings), _styles(groups, settings)
    rows, summary, sections = [], [], {}
    for number, group in enumerate(groups, 1):
        scores = score_group(group, settings.resamples)
        found = list(suites(scores))
        rows.append(all_rows(group, found, scores))
        lead, prefix = (f"{group.title}: ", f"data{number}_") if len(groups) > 1 else ("", "")
        summary += [lead + sentence for sentence in findings(group, found)]
        warnings += [lead + warning for warning in _warnings(group, found)]
        if settings.baseline and not group.chosen:
            warnings.append(f"{lead}{settings.baseline} was not tested on these images, so it is not the baseline here")
        if any(test.condition.attack != "none" for test in scores) and found[-1].kind != "attacked":
            warnings.append(f"{lead}the runs share no white-box attack, so attacks are in comparison.csv alone")
        with figure_style(settings.style):
            for suite in found:
                name = prefix + (file_name(suite.name) if suite.kind == "shifted" else _file_name(suite.name))
                sections[name] = _section(group, suite, found[0], lead, name, gallery, styles)
        sections[f"{prefix}cost"] = Section(f"{lead}Cost", [cost_table(group)])

    out.files.write("comparison.csv", csv_bytes(pd.concat(rows)))
    _export(sections, out.files)
    with figure_style(settings.style):
        gallery.finish()
    page = render(
        styles,
        out.path,
        title=f"Comparison of {len(runs)} run{'s' * (len(runs) > 1)}",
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


def _file_name(title: str) -> str:
    return "_".join(re.findall(r"\w+", title.lower().replace("∞", "inf").replace("images", "")))


def _styles(groups: list[Group], settings: ReportSettings) -> Styles:
    arms = {arm.label: arm for group in groups for arm in group.arms}
    recipes = {label: arm.recipe_label + arm.settings_label for label, arm in arms.items()}
    with figure_style(settings.style):
        return Styles({label: arm.info for label, arm in arms.items()}, recipes, users_palette())


def _section(
    group: Group, suite: Suite, clean: Suite, lead: str, name: str, gallery: Gallery, styles: Styles
) -> Section:
    pictures = gallery.draw(
        f"{name}_differences", lambda: differences_figure(group, suite.mean(), styles), _DIFFERENCES
    )
    if any(suite.levels):
        pictures += gallery.draw(f"{name}_curves", lambda: curves_figure(suite, clean.mean(), styles), _CURVES)
    return Section(lead + suite.name[0].upper() + suite.name[1:], list(suite_tables(group, suite)), pictures)


def _export(sections: dict[str, Section], files: OutputFolder) -> None:
    current = []
    for name, section in sections.items():
        for index, table in enumerate(section.tables):
            what = f"_{_file_name(re.split(',| on ', table.title)[0])}" if index else ""
            for suffix, export in _EXPORTS.items():
                current.append(f"tables/{name}{what}.{suffix}")
                files.offer(current[-1], as_utf8(export(table)))
    files.remove_stale("tables", current)


def _warnings(group: Group, found: list[Suite]) -> Iterator[str]:
    for suite in found:
        scores = next(iter(suite.tests.values()))
        if absent := [arm.label for arm in group.arms if len(scores.get(arm, ())) < len(arm.seeds)]:
            yield f"the means on {suite.name} leave out runs that lack some of its conditions: of {', '.join(absent)}"
        if suite.left_out:
            yield f"the means on {suite.name} leave out {suite.left_out} conditions that only some runs have"
    runs = ((arm.label, each) for arm in group.arms for each in arm.seeds.values())
    own = ((label, text) for label, each in runs for text in (*each.run.records.about().warnings, *each.info.warnings))
    yield from each_once(own, len(group.arms))
