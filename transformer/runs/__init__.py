"""The workdir: its config, checkpoints and metrics."""
