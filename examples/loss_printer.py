"""A Lightning callback of your own. See docs/extending.md."""

from pytorch_lightning import Callback


class LossPrinter(Callback):
    def on_validation_end(self, trainer, pl_module):
        print(f"epoch {trainer.current_epoch}: val/loss = {trainer.callback_metrics['val/loss']:.4g}")
