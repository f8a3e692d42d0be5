"""Scores for translations: text in, numbers out."""
