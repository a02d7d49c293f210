"""Two models from a plain training loop, evaluated with an energy score, DeepFool and a shift of our own.

python examples/evaluate_two_models.py
"""

import foolbox
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from calib_lightning import evaluate


def trained(model: nn.Module, pixels: Tensor, labels: Tensor) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()
    return model


def dead_rows(pixels: Tensor) -> Tensor:
    """A sensor that has lost every fourth row."""
    return pixels * (torch.arange(pixels.shape[2], device=pixels.device) % 4 != 1)[:, None]


def energy(logits: Tensor) -> Tensor:
    """From the members' logits [M, N, K] to an uncertainty [N]."""
    return -logits.logsumexp(-1).mean(0)


torch.manual_seed(0)
digits = load_digits()
pixels, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
models = {
    "linear": nn.Sequential(nn.Flatten(), nn.Linear(64, 10)),
    "two layers": nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
}

results = evaluate(
    {name: trained(model, pixels[:1300], labels[:1300]) for name, model in models.items()},
    TensorDataset(pixels[1300:], labels[1300:]),
    shifts={"dead rows": dead_rows},
    attacks={"DeepFool": foolbox.attacks.LinfDeepFoolAttack()},
    budgets=[0.05, 0.1],
    scores={"energy": energy},
)
print(results.table[["predictor", "shift", "attack", "epsilon", "accuracy", "nll", "ece", "auroc_energy"]])
print(results.report("outputs/two_models"))
