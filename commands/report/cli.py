"""`pipetune report`: a run's charts and sample answers in one HTML file."""

import argparse
from pathlib import Path

from pipetune.general_util.errors import UserError
from pipetune.general_util.files import write_atomically


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", help="the output_dir of a run, finished or not")
    parser.add_argument("--output", metavar="FILE", help="default: OUTPUT_DIR/report.html")


def run(arguments: argparse.Namespace) -> None:
    from .page import render_page
    from .run_data import read_run

    if not arguments.output_dir or arguments.output == "":  # An unset shell variable gives this.
        raise UserError("OUTPUT_DIR and --output cannot be empty.")
    if "://" in arguments.output_dir:
        raise UserError("OUTPUT_DIR is a local folder. Copy the run's metrics.jsonl into one, and name that.")
    folder = Path(arguments.output_dir).expanduser()
    target = Path(arguments.output).expanduser() if arguments.output else folder / "report.html"
    if target.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {target}: the report is a web page, so its name must end in .html.")
    record = read_run(folder)
    page = render_page(record)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another file with --output.") from error
    for note in record.notes:
        print(note)
    print(f"Wrote {target}")
