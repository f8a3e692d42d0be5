"""Text in: what a corpus's name means, and a reader for each format."""
