"""Metrics that run a published encoder. Each module's `scorer` takes what follows the colon in the metric's name."""
