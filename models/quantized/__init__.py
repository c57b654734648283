"""Frozen weights in bitsandbytes' 4 bits."""
