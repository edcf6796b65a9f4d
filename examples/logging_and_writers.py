"""Log numbers and a histogram, and pass them on: python examples/logging_and_writers.py"""

import numpy as np

import tensorvitals as vitals
from tensorvitals.writers import StatsJson, Terminal, Writer


class Best(Writer):
    """A writer of your own overrides only what it needs."""

    best = float("inf")

    def write_metrics(self, step, values, time):
        self.best = min(self.best, values["val/loss"])

    def close(self, state):
        # In one piece, since each writer has a thread of its own.
        print(f"{state}, best val/loss {self.best:.4f}\n", end="")


rng = np.random.default_rng(0)
truth, weights, config = rng.normal(size=8), np.zeros(8), {"lr": 0.02}
writers = [Terminal(every="epoch", exclude="loss"), StatsJson(), Best(include="val/loss")]

with vitals.start(config=config, writers=writers) as run:
    for _ in range(3):
        for _ in range(20):
            x = rng.normal(size=(32, 8))
            error = x @ (weights - truth)
            weights -= config["lr"] * 2 * x.T @ error / len(x)
            loss = np.mean(error**2)
            run.log(loss=loss, epoch_loss=vitals.Average(loss, over="epoch"))
        validation = {"loss": np.sum((weights - truth) ** 2), "errors": vitals.Histogram(error)}
        run.log({"val": validation}, step=run.step)
        run.end_epoch()
