"""How the collection of a posterior is going."""

import math

from pytorch_lightning import Trainer

from calib_lightning.callbacks import SWAG


def collection_diagnostics(trainer: Trainer) -> dict[str, float]:
    """Return the number of observations and the spread of the first SWAG callback of each batch size.

    The spread is the RMS of the weights' standard deviations. If it keeps growing, the iterates are still drifting,
    and not yet sampling around a mean.
    """
    diagnostics: dict[str, float] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, SWAG) and callback._moments and callback._moments.count:
            state = callback._moments.state_dict()
            name = "swag" if state["batch_size"] == 1 else f"swagbm_{state['batch_size']}"
            spread = math.sqrt(state["squares"].mean().item() / state["count"])
            diagnostics = {f"{name}_observations": state["count"], f"{name}_spread": spread} | diagnostics
    return diagnostics
