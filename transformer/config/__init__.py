"""Frozen, checked settings, and the ml-collections files that state them. Imports no JAX."""
