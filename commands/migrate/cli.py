"""Reading the file, checking that the translation loads, and printing it with its notes."""

import argparse
import os
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipetune.commands.output import for_terminal, print_line
from pipetune.general_util.errors import UserError
from pipetune.launch.arguments import nonempty

if TYPE_CHECKING:
    from .draft import Notes

_WIDTH = 120
_DS_SECTIONS = ("zero_optimization", "train_micro_batch_size_per_gpu")


def add_options(parser: argparse.ArgumentParser) -> None:
    tools = "a Hydra pipeline script, Trainer, TRL, axolotl, LLaMA-Factory or DeepSpeed"
    parser.add_argument("file", type=nonempty, metavar="FILE", help=f"the YAML or JSON of {tools}")


def run(arguments: argparse.Namespace) -> None:
    text, notes = migrate(Path(os.path.expanduser(arguments.file)))
    # The output is a config file, whatever the terminal's encoding is.
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()
    if report := _report(notes):
        print_line(for_terminal(report), "the notes", sys.stderr, "stderr")


def migrate(path: Path) -> tuple[str, "Notes"]:
    """The translation as YAML. A file that already has our keys keeps all its values."""
    from pipetune.general_util.config.yaml_file import settings_as_yaml

    from .draft import Draft
    from .translate import translate

    theirs = _read(path)
    draft = Draft(theirs)
    if any(section in theirs for section in _DS_SECTIONS) and not draft.has("model_name_or_path", "base_model"):
        draft.notes.changed.append(
            "This is a DeepSpeed config, which ds_cfg takes as it is. Add the model and the data."
        )
        return settings_as_yaml({"ds_cfg": str(path)}), draft.notes
    hydra = {"defaults": ["_self_"]} if "${" in str(theirs) else {}
    if not _problem(text := settings_as_yaml(hydra | theirs)):
        return text, draft.notes
    try:
        text = settings_as_yaml(translate(draft))
    except (TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{path} has a value of a type that its key does not take in any tool: {error}.") from error
    if problem := _problem(text):
        draft.notes.missing += [f"Mend by hand: {line}" for line in problem.splitlines()]
    return text, draft.notes


def _read(path: Path) -> dict[str, Any]:
    from pipetune.general_util.config.yaml_file import read_settings

    settings = read_settings(path, unknown=[])
    if "defaults" in settings:
        from pipetune.general_util.config.composition import Primary, compose_unresolved

        settings = compose_unresolved(Primary(path.parent, path.stem))
    if not settings:
        raise UserError(f"{path} has no settings.")
    return settings


def _problem(text: str) -> str | None:
    """Why pipetune refuses this config, if it does."""
    from pipetune.general_util.config.loading import load_config

    with tempfile.TemporaryDirectory(prefix="pipetune-") as folder:
        file = Path(folder, "migrated.yaml")
        file.write_text(text, encoding="utf-8")
        try:
            load_config(file=str(file))
        except UserError as error:
            return str(error).replace(f"{file}, ", "")
    return None


def _report(notes: "Notes") -> str:
    sections = {
        "Changed meaning": notes.changed,
        "No effect here": [f"{', '.join(names)}: {reason}." for reason, names in notes.needless.items()],
        "pipetune cannot do this": notes.missing,
    }
    return "\n".join(
        f"\n{title}:\n"
        + "\n".join(
            textwrap.fill(line, _WIDTH, initial_indent="- ", subsequent_indent="  ") for line in dict.fromkeys(lines)
        )
        for title, lines in sections.items()
        if lines
    )
