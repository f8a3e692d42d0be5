"""Text to token ids and back, with the special tokens that a model wants around them."""
