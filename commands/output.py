"""How the tables of `pipetune eval` and `pipetune report` write a figure."""


def format_metric(value: float) -> str:
    """With the points of a column in line. The perplexity of a run that has diverged may have 300 digits."""
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4e}"
