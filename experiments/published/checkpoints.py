"""Other people's checkpoints: where each lies, how it is loaded, and what was published of it."""

from dataclasses import dataclass
from pathlib import Path

RESULTS = Path(__file__).parents[1] / "results"
MNIST_BUDGET = 0.3


@dataclass(frozen=True)
class Checkpoint:
    """A published model."""

    network: str  # A function of networks.py.
    file: str  # From the folder that holds the clones.
    data: str
    settings: list[str]
    published: dict[str, float]  # Accuracy on the whole test set, by attack.

    def words(self, clones: Path) -> list[str]:
        """Return the words that have `calib` test the model as it is, in float32."""
        return [
            *("task=evaluate", "corruption=none", "trainer.precision=32-true", f"data={self.data}"),
            *("model=custom", f"model._target_=experiments.published.networks.{self.network}"),
            f"model.weights={clones / self.file}",
            *self.settings,
        ]


def _resnet(depth: int, suffix: str, error: float) -> Checkpoint:
    """Describe one of Idelbayev's ResNets, which were trained with ImageNet's mean and deviation."""
    file = f"pytorch_resnet_cifar10/pretrained_models/resnet{depth}-{suffix}.th"
    settings = [f"+model.depth={depth}", "model.mean=[0.485,0.456,0.406]", "model.std=[0.229,0.224,0.225]"]
    return Checkpoint("cifar_resnet", file, "cifar10", settings, {"none": 1 - error})


def _hardened(network: str, file: str, clean: float, autoattack: float) -> Checkpoint:
    """Describe an adversarially trained MNIST model, which takes pixels as they are."""
    published = {"none": clean, "autoattack": autoattack}
    return Checkpoint(network, file, "mnist", ["model.mean=[0]", "model.std=[1]"], published)


RESNETS = {
    "resnet20": _resnet(20, "12fca82f", error=0.0827),
    "resnet32": _resnet(32, "d509ac18", error=0.0737),
    "resnet44": _resnet(44, "014dd654", error=0.0690),
    "resnet56": _resnet(56, "4bfd9763", error=0.0661),
}
HARDENED = {
    "fast": _hardened("fast_mnist", "fast_adversarial/MNIST/models/fgsm.pth", clean=0.9850, autoattack=0.8293),
    "trades": _hardened("trades_mnist", "TRADES/checkpoints/model_mnist_smallcnn.pt", clean=0.9948, autoattack=0.9281),
}
