"""`Bundle`: what is done with a shipped predictor. Each method is one of the command line's tasks."""

from pathlib import Path
from typing import Any, Literal
from warnings import warn

import pandas as pd
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt

from calib_lightning.analysis import AbstentionSettings, Monitored
from calib_lightning.base import CalibratorName, Rate, Settings, UserError, check_settings
from calib_lightning.bundles.drift import monitor_images
from calib_lightning.bundles.exporting import (
    ExportSettings,
    check_export,
    export_file,
    find_evidence,
    is_single_file,
    write_folder_card,
)
from calib_lightning.bundles.labelling import label_in_chunks
from calib_lightning.bundles.reading import (
    LabelledReadingSettings,
    NewImages,
    PathLike,
    ReadingSettings,
    read_unlabelled,
)
from calib_lightning.bundles.recalibrating import (
    drop_training_images,
    get_calibrator_kind,
    merge_abstention_settings,
    merge_decision_settings,
    read_labelled_images,
    recalibrate_predictor,
    split_fitting_and_holdout,
)
from calib_lightning.bundles.saving import save
from calib_lightning.bundles.served import ServedPredictor
from calib_lightning.bundles.trial import TrialImages
from calib_lightning.data import TorchData
from calib_lightning.models import device_of
from calib_lightning.monitoring import require_enough_for_shift
from calib_lightning.predictors import check_calibrators
from calib_lightning.runs import DecisionSettings


class _Options(Settings):
    """The types that the keyword arguments of `Bundle`'s methods are checked against."""

    threshold: float | None = None
    unknown_rate: Rate = 0.05
    false_alarm_rate: Rate = 0.05
    seed: NonNegativeInt = 0
    calibrator: CalibratorName | Literal["same"] | None = None


class Bundle(ServedPredictor):
    """A `Predictor` that also knows its classes, its preprocessing and its thresholds.

    It comes from `load` or from `Results.bundle`.

    Attributes:
        classes: The names of its outputs, in order.
        abstention: Its thresholds, and what they promise.
        decision: Its cut, costs and class prior, or None if it answers with the most probable class.

    Example:
        ```python
        bundle = load("my_run/bundles/swagbm")
        if bundle.monitor("this_week").drift:
            bundle = bundle.recalibrate("this_week_labelled")
        bundle.export("model.onnx")
        ```
    """

    folder: Path | None = None  # Where it was loaded from. A run around that has the figures for its model card.

    def label(
        self,
        images: NewImages,
        *,
        adapt: bool = False,
        threshold: float | None = None,
        unknown_rate: float = 0.05,
        **data: Any,
    ) -> pd.DataFrame:
        """Label images, as `task=predict` does.

        Args:
            images: A file, a folder or a table of images; a list of paths or PIL images; pixels [N, C, H, W]; or a
                Dataset, whose labels are ignored.
            adapt: First adapt to these images. No guarantee holds then.
            threshold: Abstain above this uncertainty. By default the bundle's own, which has a guarantee.
            unknown_rate: The share of ordinary images that may be marked unknown.
            data: The task's `data.*` settings, such as `skip_damaged=True`.

        Returns:
            The rows of predictions.csv, one for each image.

        Example:
            ```python
            for_a_person = bundle.label("new_images").query("abstain")
            ```
        """
        options = check_settings(_Options, {"threshold": threshold, "unknown_rate": unknown_rate})
        reading = check_settings(ReadingSettings, data)
        tables = label_in_chunks(
            self,
            read_unlabelled(images, self.manifest, reading, device_of(self)),
            reading.inference,
            adapt=adapt,
            threshold=options.threshold,
            unknown_rate=options.unknown_rate,
        )
        return pd.concat(tables, ignore_index=True)

    def monitor(
        self,
        images: NewImages,
        *,
        false_alarm_rate: float = 0.05,
        unknown_rate: float = 0.05,
        seed: int = 0,
        **data: Any,
    ) -> Monitored:
        """Test unlabelled images for drift and estimate the accuracy on them, as `task=monitor` does.

        Args:
            images: At least 30, in any form that `label` takes.
            false_alarm_rate: The chance of finding drift in images like those that the guarantee was made on.
            unknown_rate: The share of ordinary images that may be marked unknown.
            seed: Chooses the sample of up to 2,000 images that the tests use.
            data: The task's `data.*` settings, such as `group_column="patient"`.

        Returns:
            An object with the keys of monitor.json as attributes.

        Example:
            ```python
            check = bundle.monitor("new_images")
            print(check.drift, check.estimated_accuracy, *check.sentences)
            ```
        """
        options = check_settings(
            _Options, {"false_alarm_rate": false_alarm_rate, "unknown_rate": unknown_rate, "seed": seed}
        )
        reading = check_settings(ReadingSettings, data)
        readable = read_unlabelled(images, self.manifest, reading, device_of(self))
        require_enough_for_shift(len(readable))
        monitored = monitor_images(
            self,
            readable,
            reading.inference,
            false_alarm_rate=options.false_alarm_rate,
            unknown_rate=options.unknown_rate,
            seed=options.seed,
        )
        return monitored.findings

    def recalibrate(
        self,
        labelled: PathLike | TorchData,
        *,
        groups: ArrayLike | None = None,
        calibrator: str | None = "same",
        **settings: Any,
    ) -> "Bundle":
        """Fit the calibrator and the thresholds again on new images, as `task=calibrate` does.

        Args:
            labelled: Class folders, a table or Parquet files, or a Dataset of (image, label).
            groups: For each item of a Dataset, the name of its group, such as a patient.
            calibrator: "temperature", "vector", "dirichlet" or None. By default the bundle's kind, or a temperature.
            settings: The task's `abstention.*`, `decision.*` and `data.*` settings, such as `risk=0.02`.

        Returns:
            A new bundle, which shares this one's members. `save` writes it.

        Example:
            ```python
            save(bundle.recalibrate("site2_labelled", risk=0.02), "for_site2")
            ```
        """
        is_same = check_settings(_Options, {"calibrator": calibrator}).calibrator == "same"
        kind = (get_calibrator_kind(self.manifest) or "temperature") if is_same else calibrator
        check_calibrators([kind] if kind else [], len(self.classes))
        abstention_changes = {key: value for key, value in settings.items() if key in AbstentionSettings.model_fields}
        decision_changes = {key: value for key, value in settings.items() if key in DecisionSettings.model_fields}
        data_settings = {
            key: value for key, value in settings.items() if key not in abstention_changes | decision_changes
        }
        decision = merge_decision_settings(self.manifest, decision_changes)
        abstention = merge_abstention_settings(self.manifest, abstention_changes)
        reading = check_settings(LabelledReadingSettings, data_settings)

        unseen = drop_training_images(read_labelled_images(labelled, self.classes, reading, groups), self.trained_on)
        fitting, holdout = split_fitting_and_holdout(
            unseen, self.manifest, reading, abstention, decision, device_of(self)
        )
        earlier = find_evidence(self.manifest, self.folder)
        recalibration = recalibrate_predictor(
            self, fitting, holdout, kind, abstention, decision, reading.inference, earlier
        )
        for warning in recalibration.warnings:
            warn(warning, stacklevel=2)
        predictor = recalibration.predictor
        return Bundle(predictor, predictor.manifest, predictor.reference, predictor.trained_on)

    def export(
        self,
        out: PathLike,
        *,
        outputs: str = "basic",
        threshold: float | None = None,
        unknown_rate: float = 0.05,
        quantize: str | None = None,
        images: NewImages | None = None,
        labelled: PathLike | TorchData | None = None,
        groups: ArrayLike | None = None,
        **data: Any,
    ) -> Path:
        """Write the bundle for another runtime, with a model card, as `task=export` does.

        A file is kept only if it answers as the bundle does. An int8 file is tried on your images instead.

        Args:
            out: A new file that ends in `.onnx` or `.pt2`. Any other name gives a bundle's folder.
            outputs: For a file: "all" adds `answer`, `unknown` and `set`. With a decision, `answer` is always there.
            threshold: For a file: abstain above this uncertainty, in place of the guaranteed threshold.
            unknown_rate: The share of ordinary images that the output `unknown` may mark.
            quantize: "int8" stores an `.onnx` file's weights in a quarter of the space. It needs one of the next two.
            images: Unlabelled images to try the int8 file on, as for `label`. It then carries no promise.
            labelled: Labelled images to try it on and to certify its thresholds, as for `recalibrate`.
            groups: For each item of a labelled Dataset, the name of its group.
            data: The task's `data.*` settings for those images.

        Returns:
            The path that it wrote.

        Example:
            ```python
            session = onnxruntime.InferenceSession(bundle.export("model.onnx", outputs="all"))
            bundle.export("small.onnx", quantize="int8", labelled="new_labelled")
            ```
        """
        out = Path(out).expanduser().absolute()
        settings = check_settings(ExportSettings, {"outputs": outputs, "quantize": quantize})
        options = check_settings(_Options, {"threshold": threshold, "unknown_rate": unknown_rate})
        reading = check_settings(LabelledReadingSettings, data)
        if images is not None and labelled is not None:
            raise UserError("give either images= or labelled=, and not both")
        check_export(out, settings, options.threshold, has_images=images is not None or labelled is not None)
        trial = None
        if labelled is not None:
            with_labels = read_labelled_images(labelled, self.classes, reading, groups)
            trial = TrialImages.of_labelled(with_labels, self, reading)
        elif images is not None:
            trial = TrialImages.of_unlabelled(images, self, reading)
        evidence = find_evidence(self.manifest, self.folder)
        if is_single_file(out):
            export_file(self, evidence, out, settings, options.threshold, options.unknown_rate, trial)
        else:
            write_folder_card(save(self, out), evidence)
        return out
