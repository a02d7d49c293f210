"""The last step of a study or an audit, while its images are still at hand."""

import pandas as pd

from calib_lightning.analysis import AbstentionSettings, renew_thresholds, wanted_thumbnails
from calib_lightning.base import lasting_imports
from calib_lightning.data import Splits
from calib_lightning.evaluation import EvaluationPlan, store_duplicates, store_mistaken_images
from calib_lightning.report import ReportSettings
from calib_lightning.runs import RunFolder


def report_with_images(
    run: RunFolder,
    splits: Splits,
    plan: EvaluationPlan,
    report: ReportSettings,
    abstention: AbstentionSettings,
    advises: bool = True,
) -> pd.DataFrame:
    """Store the images that the report shows, renew the bundles' thresholds, and write the report.

    Unless it `advises`, what is printed says nothing of shipping. It returns the rows of results.csv.
    """
    with lasting_imports():
        from calib_lightning.report import publish_run  # With matplotlib, which nothing before this needs.

    store_mistaken_images(run.records, plan.eval_sets, wanted_thumbnails(run.records) if report.images else {})
    store_duplicates(run.records, splits, report.images)
    renew_thresholds(run, abstention)
    return publish_run(run, report, abstention, advises=advises)
