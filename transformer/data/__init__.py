"""From corpus files to packed batches. Knows no model."""
