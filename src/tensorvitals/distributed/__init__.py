"""What takes several ranks to see. It reads the run folder, so it starts no collective."""
