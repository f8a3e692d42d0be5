"""Import of published models, and every export."""
