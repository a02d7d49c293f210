"""Reasons to doubt a predictor's figures, which its records show."""

from collections.abc import Iterator

from calib_lightning.base.errors import as_typed
from calib_lightning.inputs.class_order import better_order
from calib_lightning.report.results import attack_records
from calib_lightning.report.style import in_order
from calib_lightning.report.worst_case import attack_warnings
from calib_lightning.store.conditions import CLEAN
from calib_lightning.store.records import About, Record, Records

_MOST_TO_TYPE = 100  # Classes.


def predictor_warnings(records: Records) -> Iterator[tuple[str, str]]:
    """Each with its predictor's name."""
    about = records.about()
    for each in in_order(records.predictors()):
        own = [*each.warnings, *attack_warnings(attack_records(records, each))]
        if about.classes_setting and not each.calibrator and (clean := records.find(each, CLEAN)):
            own += _class_order(clean, about)
        yield from ((each.name, warning) for warning in own)


def _class_order(clean: Record, about: About) -> list[str]:
    if (better := better_order(clean.log_probs.argmax(axis=1), clean.labels, len(about.classes))) is None:
        return []
    names = [about.classes[label] for label in better[0]]
    if about.classes_setting == "labels":
        remedy = "number the labels as the model numbers its outputs"
    elif len(names) > _MOST_TO_TYPE:
        remedy = (
            f"list the classes in the model's order in a file, and give it as {about.classes_setting} with another out="
        )
    else:
        remedy = f"set {as_typed(about.classes_setting, names)} and another out="
    return [
        f"the accuracy is {clean.correct.mean():.3f}, and would be {better[1]:.3f} with the classes in another order: "
        f"if that is the model's, {remedy}"
    ]
