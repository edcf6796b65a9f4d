"""What `run.log` takes beside numbers. Nothing here imports torch, pillow or matplotlib."""
