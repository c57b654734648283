"""Autoregressive decoding through the pipeline."""
