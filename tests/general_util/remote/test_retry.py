"""The one retry, on a clock that the tests turn, and the instance role's credentials."""

from types import SimpleNamespace

import pytest

from pipetune.commands import hostfile as ec2
from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.general_util.remote import retry
from pipetune.general_util.remote.retry import Progress, Throttled, with_retries
from pipetune.general_util.remote.s3 import S3Folder
from support.metadata import metadata_server
from support.s3 import retry_quickly


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.delenv(retry.VARIABLE, raising=False)
    return clock


def attempts_until_it_gives_up(work, error=None):
    progress, attempts = Progress(), []

    def action():
        attempts.append(len(attempts))
        work(progress, attempts[-1])
        raise error or PipetuneError("It failed.")

    with pytest.raises(PipetuneError, match="It failed"):
        with_retries(action, progress=progress)
    return len(attempts)


def test_failures_are_retried_for_the_patience_with_one_warning(clock, capsys):
    assert 7 <= attempts_until_it_gives_up(lambda progress, number: None) <= 10
    assert clock.now == pytest.approx(60)
    assert capsys.readouterr().err.count("warning: It failed. Trying again") == 1


def test_a_mistake_is_not_retried(clock):
    assert attempts_until_it_gives_up(lambda progress, number: None, UserError("It failed.")) == 1


def test_silence_counts_but_the_first_time_out_gets_a_retry(clock):
    assert attempts_until_it_gives_up(lambda progress, number: clock.sleep(600)) == 2


def test_time_in_which_bytes_move_does_not_count_yet_the_retries_end(clock):
    assert 7 <= attempts_until_it_gives_up(lambda progress, number: (clock.sleep(600), progress.note_bytes())) <= 11


def test_each_new_file_starts_the_count_afresh(clock):
    def work(progress, number):
        progress.note_file(str(min(number, 20)))
        clock.sleep(600)

    assert attempts_until_it_gives_up(work) == 22


@pytest.mark.parametrize(("asked", "waited"), [(200, 200), (10**9, retry.LONGEST_ASKED_PAUSE)])
def test_the_wait_that_a_server_names_is_sat_out_within_reason(clock, asked, waited):
    assert attempts_until_it_gives_up(lambda progress, number: None, Throttled("It failed.", asked)) == 2
    assert waited <= clock.now <= waited + retry.FIRST_PAUSE


@pytest.fixture
def metadata(s3, tmp_path, monkeypatch):
    """An instance whose only credentials are its role's."""
    retry_quickly(monkeypatch)
    with metadata_server(tmp_path / "notice") as server:
        for name, value in (server.env | {"AWS_EC2_METADATA_DISABLED": "false"}).items():
            monkeypatch.setenv(name, value)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        keys = s3.env["AWS_ACCESS_KEY_ID"], s3.env["AWS_SECRET_ACCESS_KEY"]
        server.role = {"AccessKeyId": keys[0], "SecretAccessKey": keys[1], "Token": ""}
        yield server


def test_busy_instance_metadata_is_asked_again(s3, metadata):
    s3.put("file", b"content")
    metadata.busy = 3
    assert with_retries(S3Folder(s3.address).list) == {"file": 7}
    assert metadata.replies.count(429) == 3


def test_the_hostfile_builder_asks_busy_metadata_again(metadata):
    metadata.busy = 3
    assert ec2._client(None)._get_credentials().access_key == metadata.role["AccessKeyId"]


def test_an_instance_without_a_role_is_a_mistake_and_a_later_role_is_found(s3, metadata):
    role, metadata.role, folder = metadata.role, None, S3Folder(s3.address)
    with pytest.raises(UserError, match="give the instances a role"):
        with_retries(folder.list)
    metadata.role = role
    assert folder.list() == {}
