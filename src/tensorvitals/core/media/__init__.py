"""The media types that `run.log` accepts. Importing them imports no torch, Pillow or matplotlib."""
