"""Data, a calibrator and a metric of your own. docs/extending.md has the command that uses them all."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.isotonic import IsotonicRegression
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def noisy_digits(noise: float = 0.3) -> TensorDataset:
    """Return scikit-learn's digits under Gaussian noise, as pixels [1, 8, 8] in [0, 1] and labels."""
    digits = load_digits()
    pixels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    return TensorDataset((pixels + noise * torch.randn_like(pixels)).clamp(0, 1), torch.tensor(digits.target))


def sideways_digits() -> TensorDataset:
    """Return 500 such digits on their sides, as outliers."""
    pixels, labels = noisy_digits()[:500]
    return TensorDataset(pixels.rot90(dims=(2, 3)), labels)


class Isotonic(nn.Module):
    """One rising map from a probability to how often it comes true, for all classes (Zhang et al. 2020)."""

    def fit(self, log_probs: Tensor, labels: Tensor) -> nn.Module:
        is_label = nn.functional.one_hot(labels, log_probs.shape[1])
        self.regression = IsotonicRegression(out_of_bounds="clip").fit(log_probs.exp().flatten(), is_label.flatten())
        return self

    def forward(self, log_probs: Tensor) -> Tensor:
        probs = log_probs.exp()
        mapped = torch.as_tensor(self.regression.predict(probs.detach().flatten().cpu())).view_as(probs).to(probs)
        return (mapped + 0.01 * probs + 1e-12).log()  # A little of the input breaks ties, and leaves no class at zero.


def top2(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of images whose label is among the two most probable classes."""
    return float((np.argsort(-probabilities, axis=1)[:, :2] == labels[:, None]).any(axis=1).mean())
