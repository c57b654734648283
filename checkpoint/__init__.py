"""Checkpoints and shards: their format, and saving, finding and converting them."""
