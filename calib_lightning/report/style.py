"""One colour, marker and place for each predictor, in every table and figure."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from calib_lightning.base import derive_seed
from calib_lightning.runs import ADAPT, PredictorInfo

# Okabe and Ito's and Tol's colours, made for the common kinds of colour blindness, and a marker for print.
_METHODS = {
    "sgd": ("#000000", "o"),
    "adam": ("#000000", "o"),
    "pretrained": ("#000000", "o"),
    "model": ("#000000", "o"),
    "best_member": ("#000000", "o"),
    "swa": ("#E69F00", "s"),
    "swag_diag": ("#009E73", "D"),
    "swag": ("#0072B2", "^"),
    "swagbm": ("#D55E00", "v"),
    "laplace": ("#56B4E9", "p"),
    "mc_dropout": ("#999933", "X"),
    "ensemble": ("#CC79A7", "h"),
    "evidential": ("#332288", "<"),
    "binary_evidential": ("#882255", ">"),
    "distill": ("#117733", "*"),
}
_CALIBRATORS: dict[str, tuple[str, Any]] = {
    "": ("As trained", "-"),
    "temperature": ("With temperature scaling", "--"),
    "vector": ("With vector scaling", "-."),
    "dirichlet": ("With Dirichlet calibration", ":"),
    ADAPT: ("Adapted to the test images", (0, (5, 1, 1, 1, 1, 1))),
}
_VARIANT_MARKERS = "P*X<>ph"
# For methods that have no colour of their own, or whose colour is taken.
_SPARE_COLOURS = ("#AA3377", "#117733", "#6A3D9A", "#8C510A", "#17BECF", "#EE6677", "#4477AA", "#777777", "#BBAA00")


class Styles:
    """The look of each predictor on one page, by the label that it has there.

    Args:
        predictors: By label.
        recipes: By label, what tells apart the predictors of one method that were trained in other ways.
        palette: Colours to give out in order, in place of ours.
    """

    def __init__(
        self,
        predictors: Mapping[str, PredictorInfo],
        recipes: Mapping[str, str] | None = None,
        palette: Sequence[str] = (),
    ) -> None:
        self._predictors, self._colours = predictors, {}
        given: dict[tuple[str, str], str] = {}
        for label, each in sorted(predictors.items(), key=lambda item: item[1].is_named):
            family = _family(each), (recipes or {}).get(label, "")
            if family not in given:
                given[family] = palette[len(given) % len(palette)] if palette else _colour(family[0], given.values())
            self._colours[label] = given[family]

    def __contains__(self, label: str) -> bool:
        return label in self._predictors

    def colour(self, label: str) -> str:
        return self._colours[label]

    def calibrator(self, label: str) -> str:
        return self._predictors[label].calibrator

    def base_name(self, label: str) -> str:
        return self._predictors[label].base_name

    def look(self, label: str) -> dict[str, Any]:
        """Line properties. A calibrated variant is broken and hollow; SWAGBM's variants differ by marker."""
        each, family = self._predictors[label], _family(self._predictors[label])
        number = sum(each.variant) if each.variant else derive_seed(0, family)
        is_ours = family in _METHODS and not each.variant
        return {
            "color": self.colour(label),
            "marker": _METHODS[family][1] if is_ours else _VARIANT_MARKERS[number % len(_VARIANT_MARKERS)],
            "linestyle": _calibrator(each.calibrator)[1],
            "markerfacecolor": "white" if each.calibrator else self.colour(label),
        }

    def by_calibrator(self, labels: Iterable[str]) -> dict[str, list[str]]:
        """The labels under the title of the panel that each belongs in."""
        groups: dict[str, list[str]] = {}
        for label in labels:
            groups.setdefault(_calibrator(self.calibrator(label))[0], []).append(label)
        return groups


def _family(predictor: PredictorInfo) -> str:
    return predictor.base_name if predictor.is_named else predictor.method + f"+{predictor.tta}" * bool(predictor.tta)


def _calibrator(name: str) -> tuple[str, Any]:
    return _CALIBRATORS.get(name, (f"With {name}", "--"))


def _colour(family: str, taken: Iterable[str]) -> str:
    """Its own, or else a spare one that its name picks, so that it tends to be the same on every page."""
    start, taken = derive_seed(0, family) % len(_SPARE_COLOURS), set(taken)
    choices = [*_METHODS.get(family, ())[:1], *_SPARE_COLOURS[start:], *_SPARE_COLOURS[:start]]
    return next((colour for colour in choices if colour not in taken), choices[len(taken) % len(choices)])
