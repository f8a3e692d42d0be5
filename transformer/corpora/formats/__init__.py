"""One small reader a file format. Each yields (source, target) as written, with '' for a missing side."""
