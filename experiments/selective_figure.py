"""Figure 3 of Pautsch et al. 2023: the methods of several runs side by side, under white-box PGD.

python experiments/selective_figure.py OUT.png --budget 0.1 RUN [RUN …]
"""

import argparse
from pathlib import Path

import matplotlib

from calib_lightning.report.selective import risk_coverage, scored
from calib_lightning.report.selective_figures import selective_figure
from calib_lightning.report.style import RC, calibrator_of, in_order
from calib_lightning.store.run import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--budget", type=float, required=True)
    arguments = parser.parse_args()

    columns = {}
    for records in (RunFolder(path).records for path in arguments.runs):
        own = [each for each in in_order(records.predictors()) if not calibrator_of(each.name)][-1]
        attacks = {(each.attack, each.threat, each.epsilon): each for each in records.conditions(own)}
        columns[own.name] = scored(records, own, records.load(own, attacks["pgd", "white_box", arguments.budget]))
    for name, column in columns.items():
        curve = risk_coverage(column.record, column.score)
        selective = curve.selective_accuracy[0]
        print(f"{name}: plain {selective[-1]:.3f}, selective {selective[curve.level(column.threshold)]:.3f}")
    with matplotlib.rc_context(RC):
        selective_figure(columns).savefig(arguments.out)


if __name__ == "__main__":
    main()
