"""One progress bar for a whole stage, where Lightning's starts anew each epoch."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from calib_lightning.runtime.console import progress


class StageProgress(Callback):
    def __init__(self, title: str) -> None:
        self._title = title

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = (trainer.max_epochs or 0) - trainer.current_epoch
        self._bar = progress(None, self._title, total=epochs * trainer.num_training_batches, unit="batch")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        latest = {name: f"{value:.3g}" for name, value in trainer.callback_metrics.items() if name != "lr"}
        self._bar.set_postfix({"epoch": f"{trainer.current_epoch + 1}/{trainer.max_epochs}", **latest}, refresh=False)

    def on_train_batch_end(self, *_: Any) -> None:
        self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
