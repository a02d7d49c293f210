"""`+scores.NAME._target_=`: an uncertainty score of the user's, which may read features and be fitted first."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from calib_lightning.base import TARGET, UserError, describe_value, expecting_of_user_code, function_from_target, seeded


class CustomScore:
    """A user's score, from the members' logits [M, N, K] and perhaps the features [N, D] to an uncertainty [N].

    One that has `fit` is given tensors on the CPU, so that what it has learnt need never follow a device.
    """

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = name
        self.config = config
        with seeded(0):
            self._function: Any = function_from_target(config, f"scores.{name}")
        if isinstance(self._function, nn.Module):
            self._function.requires_grad_(False).eval()
        self._parameters = _parameter_names(self._function)

    @property
    def needs_features(self) -> bool:
        return "features" in self._parameters

    @property
    def fitted_on(self) -> list[str]:
        """Those of `logits`, `features` and `labels` that its `fit` takes. It is empty if there is no `fit`."""
        if not hasattr(self._function, "fit"):
            return []
        names = _parameter_names(self._function.fit)
        taken: list[str] = [name for name in ("logits", "features", "labels") if name in names]
        if not taken:
            raise UserError(f"{self._setting}: name the parameters of its fit logits, features or labels")
        return taken

    def fit(self, training: Mapping[str, Tensor]) -> None:
        """Fit it on the `logits` [M, N, K], `features` [N, D] and `labels` [N] of training images."""
        with expecting_of_user_code(f"{self._setting} must fit on {', '.join(self.fitted_on)}"), seeded(0):
            self._function.fit(**{name: training[name].clone() for name in self.fitted_on})

    def __call__(self, logits: Tensor, features: Tensor | None = None) -> Tensor:
        device = torch.device("cpu") if hasattr(self._function, "fit") else logits.device
        inputs = {"logits": logits, "features": features}
        first = "features" if self._parameters[:1] == ["features"] else "logits"
        taken = {
            name: tensor.to(device, copy=True)
            for name, tensor in inputs.items()
            if tensor is not None and (name == first or name in self._parameters)
        }
        values = self._function(taken.pop(first), **taken)
        if getattr(values, "shape", None) != logits.shape[1:2]:
            raise UserError(f"{self._setting} must give a value for each image, and gave {describe_value(values)}")
        return torch.as_tensor(values).float().to(logits.device)

    def state(self) -> dict[str, Tensor]:
        """Return what it has learnt: its attributes that are tensors and, for a module, its state dict."""
        attributes = {
            name: value for name, value in getattr(self._function, "__dict__", {}).items() if isinstance(value, Tensor)
        }
        return attributes | (self._function.state_dict() if isinstance(self._function, nn.Module) else {})

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state` returned. Its tensors may have shapes that only fitting decided."""
        for path, tensor in state.items():
            parent_name, _, name = path.rpartition(".")
            parent = self._function.get_submodule(parent_name) if parent_name else self._function
            is_parameter = isinstance(getattr(parent, name, None), nn.Parameter)
            setattr(parent, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def can_be_stored(self, logits: Tensor, features: Tensor) -> bool:
        """Tell whether a new instance with this one's `state` gives these images the same values."""
        with suppress(Exception):  # Without what it has learnt, a user's code may fail in any way.
            again = CustomScore(self.name, self.config)
            again.load_state(self.state())
            return torch.allclose(again(logits, features), self(logits, features))
        return False

    @property
    def _setting(self) -> str:
        return f"scores.{self.name}.{TARGET}={self.config[TARGET]}"


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters of a function or of a module's `forward`. A built-in function shows none."""
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters)
    except ValueError:
        return []
