"""Search over any `step` function. Knows no model."""
