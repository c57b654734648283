"""Attention over packed examples: its kernels, the choice among them, and the KV cache."""
