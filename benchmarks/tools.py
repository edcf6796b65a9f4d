"""Each tool watches one training at every step. It yields what to call after a step and a turn."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.workloads import Training


class Calls(NamedTuple):
    after_step: Callable[[Tensor], object] = lambda loss: None
    after_turn: Callable[[], object] = lambda: None


@contextmanager
def bare(training: Training, folder: str) -> Iterator[Calls]:
    yield Calls()


@contextmanager
def tensorvitals(training: Training, folder: str) -> Iterator[Calls]:
    import tensorvitals as vitals

    with vitals.watch(training.model, training.optimizer, dir=folder) as run:
        yield Calls(lambda loss: run.log(loss=loss), run.flush)


@contextmanager
def empty_hooks(training: Training, folder: str) -> Iterator[Calls]:
    with _visiting(training, lambda name, tensor: None):
        yield Calls()


@contextmanager
def torch_ops(training: Training, folder: str) -> Iterator[Calls]:
    """Seven statistics from the fastest torch ops that give them. Nothing is stored."""
    pending: list[Tensor] = []

    def visit(name: str, tensor: Tensor) -> None:
        values = tensor.detach().reshape(-1)
        pending.extend((*values.aminmax(), values.sum(), values.dot(values)))
        pending.append(values.count_nonzero().float())

    def read(loss: Tensor) -> None:
        torch.stack(pending).tolist()
        pending.clear()

    with _visiting(training, visit):
        yield Calls(read)


@contextmanager
def wandb_watch(training: Training, folder: str) -> Iterator[Calls]:
    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
    import wandb

    with wandb.init(dir=folder, mode="offline") as run:
        run.watch(training.model, log="all", log_freq=1)
        yield Calls(lambda loss: run.log({"loss": loss.item()}))
        run.unwatch(training.model)


@contextmanager
def tensorboard(training: Training, folder: str) -> Iterator[Calls]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer, _visiting(training, writer.add_histogram):
        yield Calls(lambda loss: writer.add_scalar("loss", loss.item()), writer.flush)


@contextmanager
def _visiting(training: Training, visit: Callable[[str, Tensor], object]) -> Iterator[None]:
    """Show `visit` every output, weight, and gradient of either."""

    def on_output(name: str) -> Callable[..., None]:
        def on_gradient(gradient: Tensor) -> None:
            visit(f"output_grad/{name}", gradient)

        def hook(module: object, args: object, output: Tensor) -> None:
            visit(f"output/{name}", output)
            output.register_hook(on_gradient)

        return hook

    def on_step(*_: object) -> None:
        for name, weight in parameters:
            visit(f"weight/{name}", weight)
            visit(f"weight_grad/{name}", weight.grad)

    parameters = list(training.model.named_parameters())
    modules = training.model.named_modules()
    handles = [module.register_forward_hook(on_output(name)) for name, module in modules]
    handles.append(training.optimizer.register_step_pre_hook(on_step))
    yield
    for handle in handles:
        handle.remove()


TOOLS = {
    tool.__name__: tool
    for tool in (bare, empty_hooks, tensorvitals, torch_ops, wandb_watch, tensorboard)
}
