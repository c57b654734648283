"""Scoring the evaluation sets, by their loss and by generated answers."""
