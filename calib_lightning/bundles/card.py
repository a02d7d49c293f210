"""A model card in the Hugging Face Hub's form. Of a user's own words, only the classes' names are in it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from huggingface_hub import EvalResult, ModelCardData

from calib_lightning.analysis import METRIC_TITLES, ExpectedCounts, percent
from calib_lightning.base import VERSION, format_bytes, quote_names
from calib_lightning.bundles.promises import Promise, promises_of
from calib_lightning.runs import Estimate, Evidence, Manifest

_MOST_CLASSES = 20  # Those that are listed by name.
_LIBRARIES = {".onnx": "onnx", ".pt2": "pytorch"}
_TITLES = METRIC_TITLES | {
    "answer_accuracy": "Accuracy of its decision",
    "coverage": "Images that it answers",
    "risk": "Errors among those answers",
    "set_coverage": "Sets that hold the right class",
}
_NOT_SHARES = ("nll", "ece", "auroc", "average_precision")
_IMAGES = {"test": "test images", "out_of_fold": "out-of-fold answers", "holdout": "held-out images"}
_RATES = {
    "sensitivity": "It flags at least {} of the positive images",
    "specificity": "It passes at least {} of the images that are not positive",
    "precision": "At least {} of the images that it flags are positive",
    "risk": "At most {} of the answers that it does not defer are wrong",
    "coverage": "At least {} of its prediction sets hold the right class",
    "coverage_of_each_class": "In each class, at least {} of its prediction sets hold that class",
}
_OUTPUTS = {
    "probabilities": "of each class, `[N, K]`",
    "uncertainty": "higher where it is less sure, `[N]`",
    "abstain": "whether to send the image to a person, `[N]`",
    "answer": "the number of the class to answer with, `[N]`",
    "unknown": "whether the image seems to be of no known class, `[N]`",
    "set": "whether each class is in the prediction set, `[N, K]`",
}
_MARKUP = re.compile(
    r"[\\`*\[\]<>|~$&#\x00-\x1f\x7f-\x9f\u2028\u2029]"  # For Markdown, HTML or the Hub's mathematics.
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore within a word is none.
    r"|@|:(?=/)|(?<=www)\.",  # These would make a link.
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ExportedFile:
    """What a card says of a single file, beyond the bundle that it was made from."""

    suffix: str
    size: int
    sha256: str
    outputs: Sequence[str]
    promises: Mapping[str, Promise]
    threshold: float | None
    unknown_rate: float | None
    quantisation: Sequence[str] = ()  # For an int8 file: sentences on how it was checked.
    is_measured: bool = True  # If not, the figures are those of the float32 bundle.


def model_card(manifest: Manifest, file: ExportedFile | None = None) -> str:
    """Return the card of a bundle's folder, or of a `file` that was made from it."""
    return _Card(manifest, file).text()


class _Card:
    """A card's sections. Each method yields the paragraphs of one."""

    def __init__(self, manifest: Manifest, file: ExportedFile | None) -> None:
        self._manifest = manifest
        self._file = file
        self._evidence = manifest.evidence
        self._promises = file.promises if file else promises_of(manifest)
        stored_threshold = manifest.abstention.threshold if manifest.abstention else None
        self._threshold = file.threshold if file else stored_threshold
        self._has_other_threshold = self._threshold != stored_threshold
        self._is_measured = file is None or file.is_measured

    def text(self) -> str:
        sections = {
            "Promises": self._promised(),
            "How it decides": self._decision(),
            "Quantisation": self._file.quantisation if self._file else (),
            "Data": self._data(),
            "Results": self._results(),
            "Limits": self._limits(),
            "How to use it": self._use_of_file(self._file) if self._file else self._use_of_folder(),
        }
        paragraphs = [f"---\n{self._front_matter()}\n---", *self._opening()]
        for title, section in sections.items():
            if body := list(section):
                paragraphs += [f"## {title}", *body]
        return "\n\n".join(paragraphs) + "\n"

    def _front_matter(self) -> str:
        evidence = self._evidence
        results = []
        if evidence and self._is_measured:
            results = [
                EvalResult(
                    task_type="image-classification",
                    dataset_type=evidence.data_set or "private",
                    dataset_name=f"{evidence.data_set or 'Private data'}, {_IMAGES[evidence.images]}",
                    metric_type=name,
                    metric_name=title,
                    metric_value=round(estimate.value, 4),
                )
                for name, title, estimate in self._figures(evidence)
            ]
        tags = ["calibration", "int8"] if self._file and self._file.quantisation else ["calibration"]
        return ModelCardData(
            library_name=_LIBRARIES[self._file.suffix] if self._file else "calib_lightning",
            pipeline_tag="image-classification",
            tags=tags,
            model_name="image-classifier" if results else None,
            eval_results=results or None,
        ).to_yaml()

    def _opening(self) -> Iterator[str]:
        manifest = self._manifest
        frame = manifest.frame
        yield f"# Image classifier for {self._names(range(len(manifest.classes)), 4)}"
        evidence = self._evidence
        advice = evidence.advice if evidence else None
        is_as_judged = evidence and evidence.images != "holdout" and self._is_measured and not self._has_other_threshold
        if advice and is_as_judged:
            yield f"> **{_as_text(advice.sentences[0])}**"
        elif advice and advice.advice != "ship":
            yield f"> **Before it was changed, its run said: {_as_text(advice.sentences[0])}**"
        else:
            yield "> No run has judged whether it is ready to ship as it is here."
        if advice:
            yield from (f"> {_as_text(fault)}" for fault in advice.sentences[1:])
        folds = f", as the mean of {manifest.facts['folds']:.0f} folds' models" if "folds" in manifest.facts else ""
        yield (
            f"It sorts images of {frame['channels']}×{frame['height']}×{frame['width']} into "
            f"{len(manifest.classes):,} classes{folds}. {_architecture(manifest)} This card was written by "
            f"calib_lightning {VERSION}."
        )

    def _promised(self) -> Iterator[str]:
        if not self._promises:
            yield "**It carries no promise.**"
            return
        lines = []
        for promise in self._promises.values():
            sureness = f"at {percent(promise.confidence)} confidence" if promise.confidence else "on average"
            basis = promise.basis.replace("_", "-")
            lines.append(f"{_RATES[promise.rate].format(percent(promise.level))}: **{basis}**, {sureness}.")
        yield _bullets(lines)
        decision = self._manifest.decision
        prior = ", at the class shares below" if decision and decision.prior else ""
        groups = " One random image of each group counts." if self._evidence and self._evidence.groups else ""
        yield f"This is only for images like those that its thresholds were set on{prior}.{groups}"
        if any(promise.basis == "cross_validated" for promise in self._promises.values()):
            yield (
                "Cross-validation is no proof. Each image was answered by the one model that had not seen it, and this "
                "is the mean of all the folds' models."
            )

    def _decision(self) -> Iterator[str]:
        decision = self._manifest.decision
        classes = self._manifest.classes
        cut = decision.cut(len(classes)) if decision and decision.positive else None
        if decision is None:
            yield "It answers with the most probable class."
        elif cut is None:
            yield "It answers with the class of least expected cost, which need not be the most probable one."
        else:
            yield f"It flags an image as {self._names(decision.positive)} from a probability of {percent(cut, 3)}."
        if decision and decision.settings.promise and "answer" not in self._promises:
            rate, level = decision.settings.promise
            yield f"A {rate} of {percent(level)} was asked of it, and **it does not promise that**."
        if decision and (decision.costs or decision.prior):
            columns = {"Class": [_as_text(name) for name in classes]}
            if decision.costs:
                columns["Cost of missing it"] = [f"{cost:.3g}" for cost in decision.costs]
            if decision.prior:
                columns["Share in use, which the probabilities assume"] = [percent(part, 3) for part in decision.prior]
            yield _table(columns, list(zip(*columns.values(), strict=True)), _MOST_CLASSES)
        yield from self._counts()
        if self._threshold is None:
            yield "It defers no image."
            return
        yield f"It defers an image to a person if its uncertainty is above {self._threshold:.4g}."
        if "abstain" not in self._promises:
            yield "That threshold promises nothing."
        if "answer" in self._promises:
            yield (
                "The promise above is about every image's answer. With deferring, a sensitivity holds only if deferred "
                "images count as flagged, and a specificity or a precision does not."
            )

    def _counts(self) -> Iterator[str]:
        evidence = self._evidence
        decision = self._manifest.decision
        if not (decision and evidence and self._is_measured and {"sensitivity", "specificity"} <= {*evidence.figures}):
            return
        positives = sum(evidence.class_counts[label] for label in evidence.positive)
        prevalence = decision.prevalence or positives / _image_count(evidence)
        counts = ExpectedCounts(
            prevalence, evidence.figures["sensitivity"].value, evidence.figures["specificity"].value
        )
        source = "the prevalence in use" if decision.prevalence else "the prevalence of its data"
        promise = self._promises.get("answer")
        yield counts.describe(source, promise.level if promise and promise.rate == "sensitivity" else None)

    def _data(self) -> Iterator[str]:
        evidence = self._evidence
        if evidence is None:
            return
        source = f"`{evidence.data_set}`" if evidence.data_set else "its maker's own data"
        groups = f" in {evidence.groups:,} groups" if evidence.groups else ""
        origin = {
            "test": f"test images{groups}, of {source}",
            "out_of_fold": f"images{groups}, of {source}. Each was answered by a model that had not been trained on it",
            "holdout": f"images{groups} that were held out when its thresholds were set again",
        }
        training = f"It was trained on {evidence.training_images:,} images. " if evidence.training_images else ""
        yield f"{training}The results are from {_image_count(evidence):,} {origin[evidence.images]}."
        counts = zip(self._manifest.classes, evidence.class_counts, strict=True)
        rows = [(_as_text(name), f"{count:,}") for name, count in counts]
        if evidence.unknown_count:
            rows.insert(0, ("(classes that it lacks)", f"{evidence.unknown_count:,}"))
        yield _table(["Class", "Images"], rows, _MOST_CLASSES)

    def _results(self) -> Iterator[str]:
        evidence = self._evidence
        if evidence is None:
            yield "There are none to show: the bundle came with no record of a test."
            return
        if not self._is_measured:
            yield "**These are the float32 model's. This file has not been tested on labelled images.**"
        rows = [(title, *_with_interval(name, estimate)) for name, title, estimate in self._figures(evidence)]
        yield _table(["Measure", "Value", "95% interval"], rows)
        notes = []
        if "sensitivity" in evidence.figures:
            notes.append(f"Positive means {self._names(evidence.positive)}.")
        if decision := self._manifest.decision:
            notes.append("Accuracy and balanced accuracy are by the most probable class.")
            if decision.prior:
                notes.append(
                    "They, the NLL and the ECE are at the data's own class shares, and the rest at those in use."
                )
        if evidence.images != "test" and self._promises:
            notes.append("The same images set its thresholds and gave these figures.")
        if notes:
            yield " ".join(notes)
        if evidence.weak_spots:
            yield "### Where it does worst"
            spots = [
                (spot.place, _TITLES[spot.rate], f"{spot.images:,}", *_with_interval(spot.rate, spot.estimate))
                for spot in evidence.weak_spots
            ]
            yield _table(["Tested on", "Measure", "Images", "Value", "95% interval"], spots)

    def _figures(self, evidence: Evidence) -> Iterator[tuple[str, str, Estimate]]:
        """Yield each figure with its name and title, but none that another threshold has outdated."""
        for name, estimate in evidence.figures.items():
            if not (self._has_other_threshold and name in ("coverage", "risk")):
                yield name, _TITLES[name], estimate

    def _limits(self) -> Iterator[str]:
        evidence = self._evidence
        limits = [
            "Nothing here holds for images of another camera, site or time, or for images that were made to fool it. "
            "Test it on labelled images from where it is to be used.",
            "It gives every image one of its classes, even an image that is of none.",
        ]
        if evidence and not evidence.weak_spots:
            limits.append("This card has no figures under shifts or attacks.")
        if evidence and evidence.run_warnings:
            limits.append(f"Warnings on the data or the model, which its run's report has: {evidence.run_warnings}.")
        limits.append("This card states no licence. Those of its data and of any pretrained weights apply.")
        yield _bullets(limits)

    def _use_of_folder(self) -> Iterator[str]:
        networks = list(self._manifest.predictor.networks())
        arguments = ""
        if any(network.model["kind"] == "python" for network in networks):
            yield "It holds the weights of a module whose code is not here, so it needs an instance of that."
            arguments += ", model=instance"
        if self._manifest.names_code:
            yield "Loading it imports and runs code that `bundle.json` names."
            arguments += ", trust_code=True"
        yield _python(
            "from calib_lightning import load",
            "",
            f'bundle = load("."{arguments})  # This folder.',
            'predictions = bundle.label("new_images")',
        )

    def _use_of_file(self, file: ExportedFile) -> Iterator[str]:
        frame = self._manifest.frame
        yield (
            f"This card is of the file of {format_bytes(file.size)} with the SHA-256 `{file.sha256}`. Its input "
            f"`pixels` is float32 `[N, {frame['channels']}, {frame['height']}, {frame['width']}]` in [0, 1], not "
            "normalised. Its metadata has the `classes` in order, and under `resize` how to bring images to that size."
        )
        outputs = ", ".join("sets" if name == "set" else name for name in file.outputs)  # `set` is Python's own.
        if file.suffix == ".onnx":
            opening = ("import onnxruntime", "", 'model = onnxruntime.InferenceSession("model.onnx")')
            yield _python(*opening, f'{outputs} = model.run(None, {{"pixels": pixels}})')
        else:
            opening = ("import torch", "", 'model = torch.export.load("model.pt2").module()')
            yield _python(*opening, f"{outputs} = model(pixels)")
        meanings = dict(_OUTPUTS)
        if self._manifest.decision:
            meanings["answer"] += ". Use this, and not the most probable class"
        if file.unknown_rate is None:
            meanings["unknown"] = "always false, since it has no threshold for unknown images"
        else:
            meanings["unknown"] += f". It is set to mark about {percent(file.unknown_rate)} of ordinary images"
        if not self._manifest.abstention or self._manifest.abstention.set_threshold is None:
            meanings["set"] = "every class, since it has no threshold for sets"
        yield _table(["Output", "Is"], [(f"`{name}`", meanings[name]) for name in file.outputs])

    def _names(self, labels: Iterable[int], most: int = _MOST_CLASSES) -> str:
        return _as_text(quote_names((self._manifest.classes[label] for label in labels), most))


def _architecture(manifest: Manifest) -> str:
    """Say what its networks are, in their libraries' words. A model's own name may be that of a private folder."""
    names = set()
    for network in manifest.predictor.networks():
        model = network.model
        name = "its maker's own" if model["kind"] in ("custom", "python") else model["kind"]
        if model["kind"] == "timm":
            name = f"timm's {model['name']}"
        elif model["kind"] == "transformers":
            name = f"transformers' {model['described']['config'].get('model_type', 'model')}"
        names.add(f"a linear head on {name}" if network.frozen else name)
    return f"Its architecture is {_as_text(' and '.join(sorted(names)))}."


def _as_text(words: str) -> str:
    """Return Markdown that shows these words as they are, within a line."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", words)


def _image_count(evidence: Evidence) -> int:
    return sum(evidence.class_counts) + evidence.unknown_count


def _with_interval(name: str, estimate: Estimate) -> tuple[str, str]:
    form = ".3f" if name in _NOT_SHARES else ".1%"
    return f"{estimate.value:{form}}", f"{estimate.low:{form}} to {estimate.high:{form}}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _python(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])


def _table(headers: Iterable[str], rows: Sequence[Sequence[str]], most: int | None = None) -> str:
    """Return a Markdown table, with an ellipsis in place of any rows beyond the first `most`."""
    headers = list(headers)
    lines = [headers, ["---"] * len(headers), *rows[:most]]
    if most is not None and len(rows) > most:
        lines.append(["…"] * len(headers))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
