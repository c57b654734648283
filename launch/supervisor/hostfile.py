"""DeepSpeed's hostfile: a line `NAME slots=N` for each host."""

import re
from dataclasses import dataclass
from pathlib import Path

from pipetune.general_util.errors import UserError
from pipetune.general_util.text import decode_text

# The name goes to ssh, so it cannot start with a dash or hold anything that a shell would read.
_LINE = re.compile(r"(?P<name>[\w:][\w.:@%-]*)\s+slots\s*=\s*(?P<slots>[0-9]{1,4})(\s+max[-_]slots=[0-9]+)?", re.ASCII)


@dataclass(frozen=True)
class Host:
    name: str
    slots: int


def read_hostfile(path: str) -> list[Host]:
    try:
        text = decode_text(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the hostfile {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"The hostfile {path} is not UTF-8 text.") from error
    hosts: dict[str, Host] = {}
    for number, whole_line in enumerate(text.splitlines(), 1):
        if not (line := " ".join(whole_line.partition("#")[0].split())):
            continue
        match = _LINE.fullmatch(line)
        if not match or int(match["slots"]) == 0:
            raise UserError(f"{path}, line {number}: {line!r} is not of the form `HOST slots=N`, with N at least 1.")
        if match["name"] in hosts:
            raise UserError(f"{path}, line {number}: {match['name']} is listed twice. Give each host one line.")
        hosts[match["name"]] = Host(match["name"], int(match["slots"]))
    if not hosts:
        raise UserError(f"The hostfile {path} lists no host. Write a line `HOST slots=N` for each.")
    return list(hosts.values())
