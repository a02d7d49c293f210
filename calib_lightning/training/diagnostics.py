"""How the collection of a posterior is going."""

import math

from pytorch_lightning import Trainer

from calib_lightning.callbacks import SWAG


def collection_diagnostics(trainer: Trainer) -> dict[str, float]:
    """For the first collector of each batch size: its observations, and the RMS of the weights' standard deviations.

    A spread that keeps growing means that the iterates are still drifting, and not yet sampling around a mean.
    """
    found: dict[str, float] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, SWAG) and callback._moments and callback._moments.count:
            state = callback._moments.state_dict()
            name = "swag" if state["batch_size"] == 1 else f"swagbm_{state['batch_size']}"
            spread = math.sqrt(state["squares"].mean().item() / state["count"])
            found = {f"{name}_observations": state["count"], f"{name}_spread": spread} | found
    return found
