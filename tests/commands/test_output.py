import io
import os

import pytest

from pipetune.commands.output import for_terminal, print_line
from pipetune.general_util.errors import UserError


def test_ordinary_text_is_shown_as_it_is_and_control_characters_are_not():
    ordinary = "oui\xa0!\n\t日本\u3000語 \U0001f469\u200d\U0001f4bb \u0645\u06cc\u200c\u0631\u0648\u0645"
    assert for_terminal(ordinary) == ordinary
    assert for_terminal("\x1b[2J\r\x9b\u202e") == r"\x1b[2J\r\x9b\u202e"


def test_a_line_is_escaped_for_a_narrow_encoding():
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_line("café", file=file)
    assert file.buffer.getvalue() == b"caf\\xe9\n"


def test_a_failed_write_is_reported_once_and_closing_the_file_adds_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, pytest.raises(BrokenPipeError):
        print_line("a", file=pipe)
    with open("/dev/full", "w") as disk, pytest.raises(UserError, match="Cannot write the scores to here"):
        print_line("a", "the scores", disk, "here")
