"""Choosing the checkpoint to resume from, and bringing each rank its files."""
