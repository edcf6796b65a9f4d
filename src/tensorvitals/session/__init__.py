"""The entry points of a training script: `start`, `watch` and the `Run` that they return."""
