"""Lightning's Trainer: python examples/lightning_trainer.py"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from tensorvitals.integrations.lightning import VitalsCallback


class Regressor(lightning.LightningModule):
    def __init__(self, width=32, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 1))

    def loss(self, x):
        return nn.functional.mse_loss(self.net(x), x.sin().sum(dim=1, keepdim=True))

    def training_step(self, x):
        loss = self.loss(x)
        self.log("loss", loss)
        return loss

    def validation_step(self, x):
        self.log("val_loss", self.loss(x))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


torch.manual_seed(0)
training, validation = (DataLoader(torch.randn(size, 8), batch_size=64) for size in (2048, 256))
callback = VitalsCallback()
trainer = lightning.Trainer(
    max_epochs=3, callbacks=[callback], logger=False, enable_checkpointing=False
)
trainer.fit(Regressor(), training, validation)

print(f"Next: tensorvitals report {callback.run.path}")
