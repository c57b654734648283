"""The training run: its setup, the building of its engine, and the loop."""
