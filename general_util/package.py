"""Where the package's own files are, in a checkout as in an installation."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("commands", "launch", "engine", "checkpoint", "models", "data", "general_util")


def source_files() -> list[Path]:
    """All Python files of the package. A checkout also has tests and an environment, which are left out."""
    in_folders = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))
    return sorted([ROOT / "__init__.py", ROOT / "trainer_pipe.py", *in_folders])
