"""The SWAGBM paper's claims for a pretrained ViT that is good at CIFAR-100: DINOv2-S with LoRA."""

from evidence import Folders
from vit import PAIRS, write_tables

from calib_lightning.analysis import Arm


def name_of(arm: Arm) -> str:
    """With one snapshot to an observation, SWAGBM is SWAG."""
    return arm.predictor.replace("swagbm_1_every_10", "swag").replace("swagbm_10_every_1", "swagbm")


def main() -> None:
    pairs = [*PAIRS, ("swagbm+temperature", "adam+temperature")]
    write_tables(Folders.from_command_line(__doc__), "lora", name_of, pairs)


if __name__ == "__main__":
    main()
