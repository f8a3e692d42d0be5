"""Devices, processes, and where each array lives."""
