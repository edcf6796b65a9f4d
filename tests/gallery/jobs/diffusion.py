"""A diffusers U-Net on digits under Accelerate, validated with an average of its weights."""

import torch
from accelerate import Accelerator
from common import digits, parse_arguments
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel

args = parse_arguments(epochs=3, lr=3e-3)
accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir="out")
accelerator.init_trackers("digits")
model = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    layers_per_block=1,
    block_out_channels=(8,),
    norm_num_groups=2,
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
)
noise_schedule = DDPMScheduler(100)
loader, (held_out, _) = digits()
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
schedule = get_cosine_schedule_with_warmup(optimizer, 10, args.epochs * len(loader))
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
average = EMAModel(model.parameters(), use_ema_warmup=True)


def denoising_loss(images):
    images = images.view(-1, 1, 8, 8) * 2 - 1
    noise = torch.randn_like(images)
    times = torch.randint(100, (len(images),))
    predicted = model(noise_schedule.add_noise(images, noise, times), times).sample
    return torch.nn.functional.mse_loss(predicted, noise)


step = 0
for _ in range(args.epochs):
    model.train()
    for images, _ in loader:
        loss = denoising_loss(images[:16])
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
        rate = schedule.get_last_lr()[0]
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        average.step(model.parameters())
        accelerator.log({"loss": loss.item(), "grad_norm": norm.item(), "lr": rate}, step)
        step += 1

    model.eval()
    average.store(model.parameters())
    average.copy_to(model.parameters())
    with torch.no_grad():
        accelerator.log({"val_loss": denoising_loss(held_out).item()}, step)
    average.restore(model.parameters())
accelerator.end_training()
