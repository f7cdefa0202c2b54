"""Checkpoints: a directory of them, and how a state is written to one and read from it."""
