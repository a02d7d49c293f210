"""Image classifiers and backbones of the transformers library. None of a repository's own code is ever run."""

import inspect
import re
import sys
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from calib_lightning.base import UserError, error_in_one_line, log, quote_names, resize_and_crop

# Keys of a config that are not the architecture. Some of these could name code to fetch.
_NOT_ARCHITECTURE = re.compile(
    r"_.*|.*_implementation|auto_map|quantization_config|id2label|label2id|transformers_version"
)
_BICUBIC = Image.Resampling.BICUBIC
_SAME_PIXELS = 0.5  # The mean difference, in grey levels, up to which two images count as the same.
_SQUASHED_FROM = 384  # The side, in pixels, from which ConvNeXt's processor does not crop.


@dataclass(frozen=True)
class RepositoryDescription:
    """What a repository says of its model."""

    config: dict[str, Any]
    preprocessing: dict[str, Any]  # The fields of an InputSpec, and `is_bgr`.
    labels: list[str]  # Empty if its outputs have no names.


@cache
def describe_repository(name: str) -> RepositoryDescription:
    """Read the description of `name`: a repository on the Hub, or a folder that `save_pretrained` wrote."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if (Path(name) / "adapter_config.json").is_file():
        raise UserError(
            f"model.name={name} is a peft adapter, and not a whole model: merge it with "
            "PeftModel.merge_and_unload(), and give the folder that save_pretrained then writes"
        )
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        preprocessing = _preprocessing(transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False))
    except Exception as error:  # The Hub client's network errors share no base class.
        raise UserError(
            f"model.name={name}: transformers could not read its config.json and preprocessor_config.json: "
            f"{error_in_one_line(error):.300}"
        ) from error
    labels = [str(label) for _, label in sorted((config.id2label or {}).items())]
    are_names = len(labels) > 1 and not all(re.fullmatch(r"LABEL_\d+", label) for label in labels)
    architecture = _architecture_only(config.to_dict()) | {"num_labels": len(labels)}
    return RepositoryDescription(architecture, preprocessing, labels if are_names else [])


def build_transformers_classifier(
    config: dict[str, Any], classes: int, weights: str | None, size: int, is_bgr: bool
) -> nn.Module:
    """Build a classifier with the `weights` of a repository or folder, or else random ones.

    A head for another number of classes starts untrained.
    """
    outputs = 1 if config.get("num_labels") == 1 and classes == 2 else classes
    try:
        model_config = transformers.AutoConfig.for_model(**_architecture_only(config) | {"num_labels": outputs})
        has_head = type(model_config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        auto_class: Any = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
        if weights is None:
            model = auto_class.from_config(model_config, dtype=torch.float32)
        else:
            model = _load_pretrained(auto_class, weights, model_config)
        options = {}
        is_resized = getattr(model_config, "image_size", size) != size
        if is_resized and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            options["interpolate_pos_encoding"] = True
        model.register_forward_pre_hook(partial(_pass_as_pixel_values, is_bgr, options), with_kwargs=True)
        return model if has_head else _PooledBackbone(model, size, classes)
    except Exception as error:
        raise UserError(
            f"transformers could not make {weights or config['model_type']}: {error_in_one_line(error):.300}"
        ) from error


def _architecture_only(config: Any) -> Any:
    """Return a config without the keys that are not its architecture, at any depth."""
    if not isinstance(config, dict):
        return config
    return {
        str(key): _architecture_only(value)
        for key, value in config.items()
        if not _NOT_ARCHITECTURE.fullmatch(str(key))
    }


def _preprocessing(processor: Any) -> dict[str, Any]:
    """Return what an image processor does, as the fields of an `InputSpec` and `is_bgr`.

    Processors scale values in many ways, so the normalisation is read off their outputs for plain colours.
    """
    colours = [Image.new("RGB", (300, 300), colour) for colour in ("black", "white", "red")]
    pixels = processor(colours, return_tensors="pt")["pixel_values"].double()
    side = pixels.shape[-1]
    black, white, red = pixels[:, :, pixels.shape[-2] // 2, side // 2]
    is_bgr = bool(((red - black) / (white - black)).argmax())
    # black = (0 − mean) / std and white = (1 − mean) / std
    mean = -black / (white - black)
    std = 1 / (white - black)
    if is_bgr:
        mean = mean.flip(0)
        std = std.flip(0)

    stated = _stated_geometry(processor.to_dict(), side)
    picture = _test_picture(side)
    processed = processor([picture], return_tensors="pt")["pixel_values"][0].double()
    if is_bgr:
        processed = processed.flip(0)
    grey_levels = 255 * (processed.permute(1, 2, 0) * std + mean)
    return {
        "size": side,
        **_geometry_that_gives(grey_levels.numpy(), picture, stated),
        "mean": mean.round(decimals=6).tolist(),
        "std": std.round(decimals=6).tolist(),
        "is_bgr": is_bgr,
    }


def _stated_geometry(settings: dict[str, Any], side: int) -> dict[str, Any]:
    """Return the resize and crop that a processor's `settings` seem to state, for images that end up `side` wide."""
    size = settings["size"]
    crop_share = settings.get("crop_pct")
    resized_side = size.get("shortest_edge") or size["height"]
    return {
        "crop": crop_share if crop_share and side < _SQUASHED_FROM else _crop_share(side, resized_side),
        "interpolation": "bicubic" if settings.get("resample") == _BICUBIC else "bilinear",
        "squash": not size.get("shortest_edge") or bool(crop_share and side >= _SQUASHED_FROM),
    }


def _crop_share(side: int, resized_side: int) -> float:
    """Return `side / resized_side`, at most 1, and a shade less so that dividing by it never rounds a pixel short."""
    return min(1, side / (resized_side + 1e-9))


def _test_picture(side: int) -> Image.Image:
    """Return a picture of random blotches, half as wide again as it is high, in which any change of crop shows."""
    coarse = np.random.default_rng(0).integers(256, size=(24, 36, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((3 * side, 2 * side), _BICUBIC)


def _geometry_that_gives(target: np.ndarray, picture: Image.Image, stated: dict[str, Any]) -> dict[str, Any]:
    """Return the resize and crop that come closest to making the processor's pixels, `target` [H, W, 3], of `picture`.

    That is the `stated` one if it gives them. Some processors do more than they state, and then others are searched.
    """
    side = target.shape[1]

    def mean_error(geometry: dict[str, Any]) -> float:
        pixels = np.asarray(resize_and_crop(picture, (side, side), **geometry))
        return float(np.abs(pixels - target).mean()) if pixels.shape == target.shape else np.inf

    best = stated
    if mean_error(stated) > _SAME_PIXELS:
        crops: list[dict[str, Any]] = [
            {"crop": _crop_share(side, resized_side), "squash": squash}
            for resized_side, squash in product(range(side, 3 * side // 2 + 1), (False, True))
        ]
        best_crop = min((stated | crop for crop in crops), key=mean_error)
        best = min((best_crop | {"interpolation": mode} for mode in ("bilinear", "bicubic")), key=mean_error)
        best = min(stated, best, key=mean_error)
    if (remaining_error := mean_error(best)) > _SAME_PIXELS:
        log.warning(
            "our preprocessing differs from that of the model's own processor by %.1f grey levels on average, since it "
            "only resizes and crops to a square. To use the processor itself, call evaluate() in Python",
            remaining_error,
        )
    return best


def _load_pretrained(auto_class: Any, name: str, config: Any) -> nn.Module:
    """Load the model `name`, and warn of any layer other than its head for which it has no weights."""
    options = {"ignore_mismatched_sizes": True, "output_loading_info": True, "trust_remote_code": False}
    model, loading_info = auto_class.from_pretrained(name, config=config, dtype=torch.float32, **options)
    untrained = [*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])]
    if beyond_head := sorted(key for key in untrained if "classifier" not in key):
        log.warning("%s has no weights for %s, which start at random", name, quote_names(beyond_head, 4))
    return model


def _pass_as_pixel_values(
    is_bgr: bool, options: dict[str, Any], _model: nn.Module, inputs: tuple[Tensor], _keywords: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    """Turn a call with RGB pixels into the keyword arguments that the model takes. This is a forward pre-hook."""
    return (), {"pixel_values": inputs[0].flip(1) if is_bgr else inputs[0], **options}


class _PooledBackbone(nn.Module):
    """A linear head on the pooled output of an architecture that has no classifier in the library."""

    def __init__(self, model: nn.Module, size: int, classes: int) -> None:
        super().__init__()
        self.model = model.eval()
        with torch.no_grad():
            self.classifier = nn.Linear(self._features(torch.zeros(1, 3, size, size)).shape[1], classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier(self._features(pixels))

    def _features(self, pixels: Tensor) -> Tensor:
        """Return the model's own pooled output [N, D], or else the mean over its last tokens or feature map."""
        output = self.model(pixels)
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        states = output["last_hidden_state"]
        return states.mean(1 if states.ndim == 3 else (2, 3))
