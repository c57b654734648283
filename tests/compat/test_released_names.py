"""Every call that was valid in a release still is. The files in tests/released are never rewritten."""

import importlib
import json

import pytest

from support.commands import TESTS
from support.public_names import parameters_of, resolve

RELEASES = sorted((TESTS / "released").glob("*.json"))


def takes_every_call(now, then):
    now, then = now.split(), then.split()
    ordered = [[name.rstrip("=") for name in names if name[0] not in ":*"] for names in (now, then)]
    names, required = (
        [{name.strip(":=") for name in each if wanted(name)} for each in (now, then)]
        for wanted in (lambda name: True, lambda name: not name.endswith("="))
    )
    return ordered[0][: len(ordered[1])] == ordered[1] and names[0] >= names[1] and required[0] <= required[1]


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("a b= c= :d", True),
        ("a= b= :d=", True),
        ("b= a :d", False),
        ("a b :d", False),
        ("a b= :d :e", False),
        ("a b=", False),
    ],
)
def test_the_rule(now, expected):
    assert takes_every_call(now, "a b= :d") == expected


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_and_parameters_stay(release):
    broken = []
    for module, names in json.loads(release.read_text()).items():
        importlib.import_module(module)
        for path, then in names.items():
            try:
                now = parameters_of(resolve(module, path))
            except AttributeError:
                broken.append(f"{module}.{path} is gone")
                continue
            if then is not None and (now is None or not takes_every_call(now, then)):
                broken.append(f"{module}.{path} took ({then}), and takes ({now})")
    assert not broken, "\n".join(broken)
