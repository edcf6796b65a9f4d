"""Muon for a transformer's hidden matrices and AdamW for the rest, logged with tensorboardX."""

import torch
from common import llama, parse_arguments, token_ids
from tensorboardX import SummaryWriter

args = parse_arguments(steps=150, lr=0.01)
model = llama()
matrices = [weight for weight in model.model.layers.parameters() if weight.dim() == 2]
others = [weight for weight in model.parameters() if not any(weight is one for one in matrices)]
optimizers = torch.optim.Muon(matrices, args.lr), torch.optim.AdamW(others, 3e-3)
schedules = [torch.optim.lr_scheduler.LinearLR(one, 1, 0.1, args.steps) for one in optimizers]
held_out = token_ids(64)

with SummaryWriter("out") as writer:
    for step in range(args.steps):
        tokens = token_ids(16)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        writer.add_scalar("loss", loss.item(), step)
        writer.add_scalar("grad_norm", norm, step)
        writer.add_scalar("lr", schedules[0].get_last_lr()[0], step)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
        if step % 30 == 29:
            model.eval()
            with torch.no_grad():
                writer.add_scalar("val_loss", model(held_out, labels=held_out).loss, step)
            model.train()
