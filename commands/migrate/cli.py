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
from pipetune.general_util.text import printable
from pipetune.launch.arguments import nonempty

from .tools import SHARED_KEYS, TOOLS, recognise

if TYPE_CHECKING:
    from .credentials import Credentials
    from .draft import Notes

_WIDTH = 118
_MISSING = "pipetune cannot do this"
_DS_SECTIONS = ("zero_optimization", "train_micro_batch_size_per_gpu")


def add_options(parser: argparse.ArgumentParser) -> None:
    tools = "a Hydra pipeline script, Trainer, TRL, axolotl, LLaMA-Factory or DeepSpeed"
    parser.add_argument("file", type=nonempty, metavar="FILE", help=f"the YAML or JSON of {tools}")
    parser.add_argument(
        "--from",
        dest="tool",
        choices=TOOLS,
        metavar="TOOL",
        help=f"whose defaults hold where the file is silent: {', '.join(TOOLS)}. By default its keys tell",
    )


def run(arguments: argparse.Namespace) -> None:
    text, notes = migrate(Path(os.path.expanduser(arguments.file)), arguments.tool)
    # The output is a config file, whatever the terminal's encoding is.
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()
    if report := _report(notes):
        print_line(for_terminal(report), "the notes", sys.stderr, "stderr")


def migrate(path: Path, tool: str | None = None) -> tuple[str, "Notes"]:
    """The translation as YAML. A file that is pipetune's already keeps all its values, but for its secrets."""
    from .credentials import Credentials

    credentials = Credentials(_read(path))
    try:
        text, notes = _translated(path, credentials, tool)
    except UserError as error:
        raise UserError(credentials.without_environment(str(error))) from None
    if variables := credentials.variables_in(text):
        notes.changed.append(
            f"Secrets are not printed. Set these environment variables to them: {', '.join(variables)}."
        )
    notes.changed = list(map(credentials.without_environment, notes.changed))
    notes.missing = list(map(credentials.without_environment, notes.missing))
    # The notes go to a terminal, so the file keeps those that make its run another one.
    comment = "".join(f"# {line}\n" for line in _section(_MISSING, notes.missing).splitlines())
    return comment + text, notes


def _translated(path: Path, credentials: "Credentials", tool: str | None) -> tuple[str, "Notes"]:
    from pipetune.general_util.config.yaml_file import settings_as_yaml

    from .draft import Draft, Notes
    from .refusals import refuse_a_doubtful_guess
    from .translate import translate

    theirs = credentials.settings
    draft = Draft(theirs, TOOLS[tool] if tool else recognise(theirs))
    if any(section in theirs for section in _DS_SECTIONS) and not draft.has("model_name_or_path", "base_model"):
        note = "This is a DeepSpeed config, which ds_cfg takes as it is. Add the model and the data."
        return settings_as_yaml({"ds_cfg": str(path)}), Notes(changed=[note])
    if tool is None:
        text = settings_as_yaml(({"defaults": ["_self_"]} if "${" in str(theirs) else {}) | theirs)
        if theirs.keys() - SHARED_KEYS and not _problem(credentials.with_stand_ins(text)):
            return text, Notes()
    try:
        settings = translate(draft)
        if tool is None:
            refuse_a_doubtful_guess(draft, path)
    except (TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{path} has a value that its key does not take in any tool: {error}.") from error
    text = settings_as_yaml(settings)
    if problem := _problem(credentials.with_stand_ins(text)):
        draft.notes.missing += [f"Mend by hand: {line}" for line in problem.splitlines()]
    return text, draft.notes


def _read(path: Path) -> dict[str, Any]:
    from pipetune.general_util.config.yaml_file import read_settings

    from .credentials import without_secrets

    try:
        settings = read_settings(path, unknown=[])
        if "defaults" in settings:
            from pipetune.general_util.config.composition import Primary, compose_unresolved

            settings = compose_unresolved(Primary(path.parent, path.stem))
    except UserError as error:
        source = path.read_text("utf-8", errors="replace") if path.is_file() and os.access(path, os.R_OK) else ""
        raise UserError(without_secrets(str(error), source)) from None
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
    read_as = []
    if notes.tool:
        read_as.append(f"A config of {notes.tool.title}. If it is not, name the tool with --from.")
    if notes.defaults:
        values = (f"{key}={str(value).lower()}" for key, value in notes.defaults.items())
        read_as.append(f"That tool's defaults are written out: {', '.join(values)}.")
    sections = {
        "Read as": read_as,
        "Changed meaning": notes.changed,
        "The model cannot be opened here, so check": [f"{line}." for line in notes.unchecked],
        "No effect here": [f"{', '.join(names)}: {reason}." for reason, names in notes.needless.items()],
        _MISSING: notes.missing,
    }
    return "\n".join(f"\n{_section(title, lines)}" for title, lines in sections.items() if lines)


def _section(title: str, lines: list[str]) -> str:
    items = [
        textwrap.fill(printable(line), _WIDTH, initial_indent="- ", subsequent_indent="  ")
        for line in dict.fromkeys(lines)
    ]
    return "\n".join([f"{title}:", *items]) if items else ""
