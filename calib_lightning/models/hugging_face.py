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

from calib_lightning.base import UserError, listed, log, one_line, resize_and_crop

# What is not the architecture. Some of these could name code to fetch.
_LEFT_OUT = re.compile(r"_.*|.*_implementation|auto_map|quantization_config|id2label|label2id|transformers_version")
_BICUBIC = Image.Resampling.BICUBIC
_SAME_PIXELS = 0.5  # Grey levels, on average.
_SQUASHED_FROM = 384  # Pixels. From this size on, ConvNeXt's processor does not crop.


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]
    preprocessing: dict[str, Any]  # The fields of an InputSpec, and `is_bgr`.
    labels: list[str]  # Empty if its outputs have no names.


@cache
def describe(name: str) -> Description:
    """`name` is a repository on the Hub, or a folder that `save_pretrained` wrote."""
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
            f"{one_line(error):.300}"
        ) from error
    labels = [str(label) for _, label in sorted((config.id2label or {}).items())]
    are_names = len(labels) > 1 and not all(re.fullmatch(r"LABEL_\d+", each) for each in labels)
    return Description(_plain(config.to_dict()) | {"num_labels": len(labels)}, preprocessing, labels * are_names)


def _plain(config: Any) -> Any:
    if isinstance(config, dict):
        return {str(key): _plain(value) for key, value in config.items() if not _LEFT_OUT.fullmatch(str(key))}
    return config


def _preprocessing(processor: Any) -> dict[str, Any]:
    """Processors scale values in many ways, so that is read off their answers to plain colours."""
    colours = [Image.new("RGB", (300, 300), colour) for colour in ("black", "white", "red")]
    pixels = processor(colours, return_tensors="pt")["pixel_values"].double()
    side, (black, white, red) = pixels.shape[-1], pixels[:, :, pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    is_bgr = bool(((red - black) / (white - black)).argmax())
    mean, std = (each.flip(0) if is_bgr else each for each in (-black / (white - black), 1 / (white - black)))

    settings = processor.to_dict()
    size, share = settings["size"], settings.get("crop_pct")
    resized = size.get("shortest_edge") or size["height"]
    is_squashed = not size.get("shortest_edge") or bool(share and side >= _SQUASHED_FROM)
    stated: dict[str, Any] = {
        "crop": share if share and side < _SQUASHED_FROM else min(1, side / (resized + 1e-9)),  # So as to round up.
        "interpolation": "bicubic" if settings.get("resample") == _BICUBIC else "bilinear",
        "squash": is_squashed,
    }
    picture = _test_picture(side)
    theirs = processor([picture], return_tensors="pt")["pixel_values"][0].double()
    theirs = 255 * ((theirs.flip(0) if is_bgr else theirs).permute(1, 2, 0) * std + mean)
    statistics: dict[str, Any] = {
        "mean": mean.round(decimals=6).tolist(),
        "std": std.round(decimals=6).tolist(),
        "is_bgr": is_bgr,
    }
    return {"size": side, **_geometry_that_gives(theirs.numpy(), picture, stated), **statistics}


def _test_picture(side: int) -> Image.Image:
    """Returns blotches, half as wide again as they are high, in which any other view shows."""
    coarse = np.random.default_rng(0).integers(256, size=(24, 36, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((3 * side, 2 * side), _BICUBIC)


def _geometry_that_gives(theirs: np.ndarray, picture: Image.Image, stated: dict[str, Any]) -> dict[str, Any]:
    """Returns the resize and crop that make the processor's own pixels [H, W, 3] of the `picture`.

    That is the one which its settings seem to state, if it does. Some processors do more than they state.
    """
    side = theirs.shape[1]

    def gap(geometry: dict[str, Any]) -> float:
        ours = np.asarray(resize_and_crop(picture, (side, side), **geometry))
        return float(np.abs(ours - theirs).mean()) if ours.shape == theirs.shape else np.inf

    best = stated
    if gap(stated) > _SAME_PIXELS:
        views: list[dict[str, Any]] = [
            {"crop": min(1, side / (resized + 1e-9)), "squash": squash}
            for resized, squash in product(range(side, 3 * side // 2 + 1), (False, True))
        ]
        view = min((stated | other for other in views), key=gap)
        best = min((view | {"interpolation": each} for each in ("bilinear", "bicubic")), key=gap)
        best = min(stated, best, key=gap)
    if (remaining := gap(best)) > _SAME_PIXELS:
        log.warning(
            "our preprocessing differs from that of the model's own processor by %.1f grey levels on average, since it "
            "only resizes and crops to a square. To use the processor itself, call evaluate() in Python",
            remaining,
        )
    return best


def classifier(config: dict[str, Any], classes: int, weights: str | None, size: int, is_bgr: bool) -> nn.Module:
    """With the `weights` of a repository or folder, or else random ones. A head for other classes is new."""
    outputs = 1 if (config.get("num_labels"), classes) == (1, 2) else classes
    try:
        own = transformers.AutoConfig.for_model(**_plain(config) | {"num_labels": outputs})
        has_head = type(own) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        kind: Any = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
        model = kind.from_config(own, dtype=torch.float32) if weights is None else _pretrained(kind, weights, own)
        options = {"interpolate_pos_encoding": True}
        takes = inspect.signature(model.forward).parameters if getattr(own, "image_size", size) != size else {}
        given = {name: value for name, value in options.items() if name in takes}
        model.register_forward_pre_hook(partial(_as_it_takes_them, is_bgr, given), with_kwargs=True)
        return model if has_head else _PooledBackbone(model, size, classes)
    except Exception as error:
        raise UserError(
            f"transformers could not make {weights or config['model_type']}: {one_line(error):.300}"
        ) from error


def _pretrained(kind: Any, name: str, config: Any) -> nn.Module:
    options = {"ignore_mismatched_sizes": True, "output_loading_info": True, "trust_remote_code": False}
    model, found = kind.from_pretrained(name, config=config, dtype=torch.float32, **options)
    new = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    if beyond_head := sorted(key for key in new if "classifier" not in key):
        log.warning("%s has no weights for %s, which start at random", name, listed(beyond_head, 4))
    return model


def _as_it_takes_them(
    is_bgr: bool, options: dict[str, Any], _: nn.Module, inputs: tuple[Tensor], __: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    return (), {"pixel_values": inputs[0].flip(1) if is_bgr else inputs[0], **options}


class _PooledBackbone(nn.Module):
    """For an architecture that has no classifier in the library: its pooled output, and a linear head."""

    def __init__(self, model: nn.Module, size: int, classes: int) -> None:
        super().__init__()
        self.model = model.eval()
        with torch.no_grad():
            self.classifier = nn.Linear(self._features(torch.zeros(1, 3, size, size)).shape[1], classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier(self._features(pixels))

    def _features(self, pixels: Tensor) -> Tensor:
        output = self.model(pixels)
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        states = output["last_hidden_state"]
        return states.mean(1 if states.ndim == 3 else (2, 3))
