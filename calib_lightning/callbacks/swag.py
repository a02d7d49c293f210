"""Callbacks that decide when `SwagMoments` takes a snapshot of the weights."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from calib_lightning.base import UserError
from calib_lightning.callbacks.draws import predictor_from_draws
from calib_lightning.callbacks.snapshots import (
    SnapshotInterval,
    collector_state_key,
    count_snapshots,
    first_collection_epoch,
)
from calib_lightning.posteriors import SwagMoments, check_swag_sizes, frozen_batchnorm_layers, select_parameters
from calib_lightning.predictors import Predictor


class SWAG(Callback):
    """A callback that collects a SWAG posterior in `moments`, and keeps it in the Trainer's checkpoints.

    It only reads: the weights, the optimiser and the learning rate stay yours.

    Args:
        start: Epochs before collection begins. An int counts them, a float in [0, 1) is a share of `max_epochs`.
        every: "epoch", or the number of optimiser steps between snapshots.
        rank: How many of the latest deviations to keep. 0 gives a diagonal posterior.
        parameters: Names or glob patterns of the modules or parameters to cover. By default, all that are trainable.
        submodule: The attribute of the LightningModule that parameter names start from. By default, the module itself.
        half_precision: Keep the deviations in bfloat16.
        offload: Keep the deviations in main memory, and not on the GPU.

    Example:
        ```python
        swag = SWAG(start=0.5)
        Trainer(max_epochs=20, callbacks=[swag]).fit(module, loader)
        probabilities = swag.predictor(module, loader)(inputs).exp()
        ```
    """

    _batch_size = 1  # The snapshots in one observation.

    def __init__(
        self,
        *,
        start: float = 0.5,
        every: SnapshotInterval = "epoch",
        rank: int = 20,
        parameters: str | Sequence[str] | None = None,
        submodule: str = "",
        half_precision: bool = False,
        offload: bool = False,
    ) -> None:
        if start < 0 or (not isinstance(start, int) and not start < 1):
            raise UserError(f"start must be a whole number of epochs or a share in [0, 1); got {start}")
        if every != "epoch" and not (isinstance(every, int) and every >= 1):
            raise UserError(f"every must be 'epoch' or a positive number of steps; got {every!r}")
        check_swag_sizes(rank, self._batch_size)
        self._start = start
        self._every = every
        self._rank = rank
        self._submodule = submodule
        if isinstance(parameters, str):
            parameters = [parameters]
        self._patterns = list(parameters) if parameters else parameters
        self._storage = {"half_precision": half_precision, "offload": offload}
        self._moments: SwagMoments | None = None
        self._restored: dict[str, Any] | None = None  # A checkpoint's moments, until the model is on its device.
        self._steps = 0  # Optimiser steps since collection began.
        self._step_before_batch = 0
        self._frozen: list[str] | None = None  # The BatchNorm layers that were not updating when collection began.

    @property
    def moments(self) -> SwagMoments:
        """The posterior so far. With several processes, only the first has it."""
        if self._moments is None:
            raise UserError("no moments: collection has not begun, or this is not the process of rank 0")
        return self._moments

    def predictor(
        self, module: LightningModule, loader: Iterable[Any], members: int = 30, scale: float = 0.5, seed: int = 0
    ) -> Predictor:
        """Draw members from the posterior, and recompute for each the BatchNorm statistics that moved in training.

        Args:
            module: The module that was trained. It stays as it is. If it has no `forward`, its one network is used.
            loader: Training batches, as inputs or as (inputs, labels). It is read once for each member with BatchNorm.
            members: How many to draw.
            scale: Multiplies the covariance. 0 gives the mean of the weights (SWA).
            seed: Names the draws. Another seed gives other members.

        Returns:
            A `Predictor` on the module's device.

        Example:
            ```python
            averaged = swag.predictor(module, loader, members=30)
            probabilities = averaged(inputs).exp()
            ```
        """
        draws = self.moments.samples(scale, range(seed * members, (seed + 1) * members))
        return predictor_from_draws(module, self._submodule, draws, loader, members, seed, self._frozen)

    @property
    def state_key(self) -> str:
        return collector_state_key(
            type(self).__qualname__, self._batch_size, self._every, self._patterns, self._submodule
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse a Trainer or a module that cannot give a posterior, and start afresh under a new Trainer."""
        if stage != "fit":
            return
        if getattr(trainer.strategy, "_start_method", "popen") != "popen":
            raise UserError("a spawned or forked process cannot hand the posterior back: use strategy='ddp'")
        if self._start and not isinstance(self._start, int) and trainer.max_epochs in (None, -1):
            raise UserError(f"start={self._start} is a share of max_epochs, which is not set: give a number of epochs")
        select_parameters(pl_module.get_submodule(self._submodule), self._patterns)
        if trainer.global_step == 0:  # A new Trainer: what an earlier fit collected belongs to another trajectory.
            self._moments = None
            self._steps = 0
            self._frozen = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore a checkpoint's moments. They wait until now, since it is read before the model is on its device."""
        if self._restored is not None and trainer.is_global_zero:
            self._moments = self._new_moments(pl_module, self._patterns or list(self._restored["layout"]))
            self._moments.load_state_dict(self._restored)
        self._restored = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse training that would give fewer than two observations, if its length is known."""
        if math.isinf(trainer.num_training_batches) or getattr(trainer, "fast_dev_run", False):
            return
        steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        steps_in_max_epochs = (trainer.max_epochs or -1) * steps_per_epoch
        step_limits = [limit for limit in (steps_in_max_epochs, trainer.max_steps) if limit > 0]  # −1 is no limit.
        if not step_limits:
            return
        # A checkpoint from before this callback was added may already be past the start.
        missed_epochs = trainer.current_epoch if self._steps == 0 else 0
        steps = min(step_limits) - max(self._first_epoch(trainer), missed_epochs) * steps_per_epoch
        observations = count_snapshots(self._every, steps, steps_per_epoch) // self._batch_size
        if observations < 2:
            raise UserError(
                f"{type(self).__name__} needs at least 2 observations and would get {observations}: "
                "train for longer, start earlier or take snapshots more often"
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Take a snapshot of the weights, if one is due."""
        if trainer.current_epoch < self._first_epoch(trainer):
            return
        stepped = trainer.global_step != self._step_before_batch  # False while gradients accumulate.
        # An optimiser that is stepped behind Lightning's back never moves that count, so each batch counts as a step.
        if not pl_module.automatic_optimization and trainer.global_step == 0 and trainer.current_epoch > 0:
            stepped = True
        if stepped:
            self._steps += 1
        if self._every == "epoch":
            # Not in on_train_epoch_end: ModelCheckpoint saves before that hook when it follows validation.
            due = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        else:
            due = stepped and self._steps % self._every == 0
        if due and trainer.is_global_zero:
            if self._moments is None:
                self._moments = self._new_moments(pl_module, self._patterns)
            self._moments.update()
            if self._frozen is None:
                self._frozen = frozen_batchnorm_layers(pl_module)

    def state_dict(self) -> dict[str, Any]:
        moments = self._moments.state_dict() if self._moments else self._restored
        return {"steps": self._steps, "moments": moments, "frozen": self._frozen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps = state_dict["steps"]
        self._restored = state_dict["moments"]
        self._moments = None
        self._frozen = state_dict.get("frozen")

    def _first_epoch(self, trainer: Trainer) -> int:
        return first_collection_epoch(self._start, trainer.max_epochs or 0)

    def _new_moments(self, pl_module: LightningModule, patterns: Sequence[str] | None) -> SwagMoments:
        model = pl_module.get_submodule(self._submodule)
        return SwagMoments(model, self._rank, self._batch_size, patterns, **self._storage)


class SWAGBM(SWAG):
    """A callback for SWAG with batch means, which averages several snapshots into each observation.

    Its other arguments are those of `SWAG`.

    Args:
        batch_size: The snapshots in one observation.
        every: "epoch", or the number of optimiser steps between snapshots. By default, each step gives one.

    Example:
        ```python
        swagbm = SWAGBM(batch_size=10, start=0.5)
        Trainer(max_epochs=6, callbacks=[swagbm]).fit(module, loader)
        probabilities = swagbm.predictor(module, loader)(inputs).exp()
        ```
    """

    def __init__(
        self,
        *,
        batch_size: int = 10,
        start: float = 0.5,
        every: SnapshotInterval = 1,
        rank: int = 20,
        parameters: str | Sequence[str] | None = None,
        submodule: str = "",
        half_precision: bool = False,
        offload: bool = False,
    ) -> None:
        self._batch_size = batch_size
        super().__init__(
            start=start,
            every=every,
            rank=rank,
            parameters=parameters,
            submodule=submodule,
            half_precision=half_precision,
            offload=offload,
        )
