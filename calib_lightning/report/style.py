"""One colour, marker and place for each predictor, in every table and figure."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from calib_lightning.base import derive_seed
from calib_lightning.runs import ADAPT, PredictorInfo

# Each method's colour, and a marker that tells it apart in print. The colours are Okabe and Ito's and Tol's, made for
# the common kinds of colour blindness.
_METHOD_STYLES = {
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
# Each calibrator's panel title and line style.
_CALIBRATOR_STYLES: dict[str, tuple[str, Any]] = {
    "": ("As trained", "-"),
    "temperature": ("With temperature scaling", "--"),
    "vector": ("With vector scaling", "-."),
    "dirichlet": ("With Dirichlet calibration", ":"),
    ADAPT: ("Adapted to the test images", (0, (5, 1, 1, 1, 1, 1))),
}
_VARIANT_MARKERS = "P*X<>ph"  # For a method's variants, and for methods that have no marker of their own.
# For methods that have no colour of their own, or whose colour is taken.
_SPARE_COLOURS = ("#AA3377", "#117733", "#6A3D9A", "#8C510A", "#17BECF", "#EE6677", "#4477AA", "#777777", "#BBAA00")


class Styles:
    """The look of each predictor on one page, by the label that it has there.

    Args:
        predictors: By label.
        recipes: By label, what tells apart the predictors of one method that were trained in other ways.
        palette: Colours to give out in order, in place of the methods' own.
    """

    def __init__(
        self,
        predictors: Mapping[str, PredictorInfo],
        recipes: Mapping[str, str] | None = None,
        palette: Sequence[str] = (),
    ) -> None:
        self._predictors = predictors
        self._colours: dict[str, str] = {}
        assigned: dict[tuple[str, str], str] = {}  # Colours, by family and recipe.
        # Predictors that the user has named choose last, so that they take no method's own colour.
        for label, predictor in sorted(predictors.items(), key=lambda item: item[1].is_named):
            family = _family_name(predictor)
            key = family, (recipes or {}).get(label, "")
            if key not in assigned:
                if palette:
                    assigned[key] = palette[len(assigned) % len(palette)]
                else:
                    assigned[key] = _choose_colour(family, assigned.values())
            self._colours[label] = assigned[key]

    @classmethod
    def by_name(cls, labels: Iterable[str]) -> Self:
        """Return the looks that go with these names, such as `swag`, `SWAG` or `swag+temperature`."""
        predictors = {}
        for label in labels:
            method, _, calibrator = label.rpartition("+")
            if not calibrator or calibrator not in _CALIBRATOR_STYLES:
                method, calibrator = label, ""
            predictors[label] = PredictorInfo(label, "", method=method.lower(), calibrator=calibrator, key=method)
        return cls(predictors)

    def __contains__(self, label: str) -> bool:
        return label in self._predictors

    def colour(self, label: str) -> str:
        return self._colours[label]

    def calibrator(self, label: str) -> str:
        """Return the name of the predictor's calibrator, or "" if it has none."""
        return self._predictors[label].calibrator

    def base_name(self, label: str) -> str:
        """Return the label without the predictor's calibrator."""
        predictor = self._predictors[label]
        return label.replace(predictor.name, predictor.base_name, 1)

    def look(self, label: str) -> dict[str, Any]:
        """Return the predictor's line properties for matplotlib.

        With a calibrator, the line is broken and the marker is hollow. SWAGBM's variants differ by marker.
        """
        predictor = self._predictors[label]
        family = _family_name(predictor)
        if family in _METHOD_STYLES and not predictor.variant:
            _, marker = _METHOD_STYLES[family]
        else:
            number = sum(predictor.variant) if predictor.variant else derive_seed(0, family)
            marker = _VARIANT_MARKERS[number % len(_VARIANT_MARKERS)]
        _, linestyle = _calibrator_style(predictor.calibrator)
        return {
            "color": self.colour(label),
            "marker": marker,
            "linestyle": linestyle,
            "markerfacecolor": "white" if predictor.calibrator else self.colour(label),
        }

    def by_calibrator(self, labels: Iterable[str]) -> dict[str, list[str]]:
        """Group the labels by calibrator, under the title of that calibrator's panel."""
        groups: dict[str, list[str]] = {}
        for label in labels:
            title, _ = _calibrator_style(self.calibrator(label))
            groups.setdefault(title, []).append(label)
        return groups


def _family_name(predictor: PredictorInfo) -> str:
    """Return the name that picks a predictor's colour: the user's, or its method with any test-time augmentation."""
    if predictor.is_named:
        return predictor.base_name
    return f"{predictor.method}+{predictor.tta}" if predictor.tta else predictor.method


def _calibrator_style(name: str) -> tuple[str, Any]:
    """Return a calibrator's panel title and line style."""
    return _CALIBRATOR_STYLES.get(name, (f"With {name}", "--"))


def _choose_colour(family: str, taken: Iterable[str]) -> str:
    """Return the family's own colour if that is free, or else a spare one.

    Its name picks the first spare one to try, so that it tends to have the same colour on every page.
    """
    taken = set(taken)
    start = derive_seed(0, family) % len(_SPARE_COLOURS)
    choices = [*_SPARE_COLOURS[start:], *_SPARE_COLOURS[:start]]
    if family in _METHOD_STYLES:
        method_colour, _ = _METHOD_STYLES[family]
        choices.insert(0, method_colour)
    free = [colour for colour in choices if colour not in taken]
    return free[0] if free else choices[len(taken) % len(choices)]
