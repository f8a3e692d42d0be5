"""Tuned attention, dropout and loss, each beside the plain function that it equals."""
