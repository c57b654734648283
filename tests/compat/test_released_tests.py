"""Each release's own tests, taken from git and run unchanged against today's package."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from support.commands import TESTS

RELEASES = sorted(path.stem for path in (TESTS / "released").glob("*.json"))
# These take two minutes. PIPETUNE_TEST_RELEASED gives other arguments for pytest.
CHOSEN = [
    *("tests/test_hooks.py", "tests/test_stored.py", "tests/test_parity.py", "tests/test_resume.py"),
    *("-k", "test_hooks or test_stored or (test_parity and 2x2 and fp32) or (test_resume and layout)"),
]


@pytest.mark.slow
@pytest.mark.parametrize("commit", RELEASES)
def test_a_releases_tests_pass(commit, tmp_path):
    archive = subprocess.run(
        ["git", "archive", commit, "tests", "examples", "pyproject.toml"], cwd=TESTS.parent, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    arguments = os.environ.get("PIPETUNE_TEST_RELEASED", "").split() or CHOSEN
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--basetemp", tmp_path / "temp", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
