"""A GAN on digits under Lightning, with manual optimization."""

import lightning
import torch
from common import digits, parse_arguments
from torch import nn
from torch.nn.functional import softplus

args = parse_arguments(epochs=6, lr=1e-3)


class GAN(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        hidden = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.LeakyReLU(0.2)
        self.generator = nn.Sequential(*hidden, nn.Linear(64, 64), nn.Tanh())
        self.discriminator = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))

    def training_step(self, batch):
        for_generator, for_discriminator = self.optimizers()
        real = batch[0] * 2 - 1
        with for_generator.toggle_model():
            fake = self.generator(torch.randn(len(real), 16))
            g_loss = softplus(-self.discriminator(fake)).mean()
            self.update(for_generator, g_loss)
        with for_discriminator.toggle_model():
            d_loss = softplus(-self.discriminator(real)).mean()
            d_loss = d_loss + softplus(self.discriminator(fake.detach())).mean()
            self.update(for_discriminator, d_loss)
        self.log_dict({"g_loss": g_loss, "d_loss": d_loss, "lr": args.lr})

    def update(self, optimizer, loss):
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    def validation_step(self, batch):
        fake = self.generator(torch.randn(len(batch[0]), 16))
        self.log("val_mae", (fake.mean(0) - (batch[0] * 2 - 1).mean(0)).abs().mean())

    def configure_optimizers(self):
        parts = self.generator, self.discriminator
        return [torch.optim.Adam(part.parameters(), args.lr, (0.5, 0.999)) for part in parts]


loader, held_out = digits()
lightning.Trainer(
    max_epochs=args.epochs,
    accelerator="cpu",
    logger=lightning.pytorch.loggers.TensorBoardLogger("out"),
    log_every_n_steps=5,
    enable_checkpointing=False,
    enable_progress_bar=False,
).fit(GAN(), loader, torch.utils.data.DataLoader([held_out], batch_size=None))
