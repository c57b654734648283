"""`pipetune report`: one run, or a comparison of several, in one HTML file."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pipetune.general_util.errors import UserError
from pipetune.general_util.files import write_atomically

if TYPE_CHECKING:
    from .run_data import RunRecord


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output_dir", metavar="RUN", help="the output_dir of a run, finished or not, or a folder of runs"
    )
    parser.add_argument("others", nargs="*", default=[], metavar="RUN", help="further runs, to compare with it")
    parser.add_argument("--output", metavar="FILE", help="default: report.html in RUN or, for several, in this folder")


def run(arguments: argparse.Namespace) -> None:
    from .comparison import names_of, render_comparison
    from .page import render_page

    given = [arguments.output_dir, *arguments.others]
    if "" in (*given, arguments.output):  # An unset shell variable gives this.
        raise UserError("RUN and --output cannot be empty.")
    if any("://" in name for name in given):
        raise UserError("RUN is a local folder. Copy the run's metrics.jsonl into one, and name that.")
    folders = [Path(name).expanduser() for name in given]
    home = folders[0] if len(folders) == 1 else Path()
    target = Path(arguments.output).expanduser() if arguments.output else home / "report.html"
    if target.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {target}: the report is a web page, so its name must end in .html.")
    records, notes = _read_runs(folders)
    if len(records) == 1:
        notes = records[0].notes = notes + records[0].notes
        page = render_page(records[0])
    else:
        notes += [
            f"{name}: {note}" for name, each in zip(names_of(records), records, strict=True) for note in each.notes
        ]
        page = render_comparison(records, notes)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another file with --output.") from error
    for note in notes:
        print(note)
    print(f"Wrote {target}")


def _read_runs(folders: list[Path]) -> tuple[list["RunRecord"], list[str]]:
    """The runs, each once, and notes on a sweep's unreadable ones. A job that failed must not hide the rest."""
    from .run_data import read_run, runs_in

    records, notes = [], []
    for folder in folders:
        if not (inside := runs_in(folder)):
            records.append(read_run(folder))
        for path in inside:
            try:
                records.append(read_run(path))
            except UserError as error:
                notes.append(f"A run is left out. {error}")
    if not records:
        raise UserError(notes[0].removeprefix("A run is left out. "))
    return list({record.folder.resolve(): record for record in records}.values()), notes
