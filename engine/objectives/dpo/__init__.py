"""Direct preference optimisation: its objective, its loss, and the scores of its reference model."""
