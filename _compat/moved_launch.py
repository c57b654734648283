"""More rows of the table in `moved.py`."""

MOVED = {}  # type: dict[str, str]
