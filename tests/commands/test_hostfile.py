"""`pipetune hostfile`, on moto's EC2."""

import uuid

import boto3
import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from deepspeed.launcher.runner import fetch_hostfile

from pipetune.commands import hostfile as ec2
from pipetune.commands.main import main
from pipetune.launch.supervisor.hostfile import read_hostfile
from support.s3 import moto


@pytest.fixture(scope="module")
def endpoint():
    with moto() as server:
        yield f"http://127.0.0.1:{server.port}"


class Cloud:
    def __init__(self):
        self.client = boto3.Session().client("ec2")
        self.job = uuid.uuid4().hex
        self.tag = f"--tag=job={self.job}"

    def start(self, kind="p4d.24xlarge", count=1, zone="us-east-1a", **tags):
        tags = [{"Key": key, "Value": value} for key, value in ({"job": self.job} | tags).items()]
        return self.client.run_instances(
            ImageId="ami-12345678",
            InstanceType=kind,
            MinCount=count,
            MaxCount=count,
            Placement={"AvailabilityZone": zone},
            TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
        )["Instances"]


@pytest.fixture
def cloud(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    return Cloud()


def addresses(instances):
    return {instance["PrivateIpAddress"] for instance in instances}


def listed(capsys):
    return {line.split()[0] for line in capsys.readouterr().out.splitlines()}


def test_running_instances_of_every_page_are_listed_with_their_gpus(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(ec2, "PAGE_SIZE", 5)
    large = [instance for _ in range(7) for instance in cloud.start()]
    small = cloud.start("g5.12xlarge", count=2)
    cloud.start(job="another")
    cloud.client.stop_instances(InstanceIds=[cloud.start()[0]["InstanceId"]])
    cloud.client.terminate_instances(InstanceIds=[cloud.start()[0]["InstanceId"]])
    assert "NextToken" in cloud.client.describe_instances(MaxResults=5)

    hostfile = str(tmp_path / "hostfile")
    assert main(["hostfile", cloud.tag, "--output", hostfile]) == 0
    expected = dict.fromkeys(addresses(large), 8) | dict.fromkeys(addresses(small), 4)
    assert fetch_hostfile(hostfile) == {host.name: host.slots for host in read_hostfile(hostfile)} == expected


def test_the_oldest_instance_comes_first(cloud, capsys):
    from moto.ec2.models import ec2_backends

    instances = cloud.start(count=4)
    for day, instance in zip("3142", instances, strict=True):
        stored = ec2_backends["123456789012"]["us-east-1"].get_instance(instance["InstanceId"])
        stored.launch_time = f"2025-01-0{day}T00:00:00.000Z"
    assert main(["hostfile", cloud.tag]) == 0
    first_words = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert first_words == [instances[place]["PrivateIpAddress"] for place in (1, 3, 0, 2)]


def test_an_instance_needs_every_key_and_one_of_its_values(cloud, capsys):
    first, second, _ = (cloud.start(role=role) for role in ("a=1, b", "second", "third"))
    cloud.start(job="another", role="second")
    assert main(["hostfile", cloud.tag, "--tag", "role=a=1, b", "--tag", "role=second"]) == 0
    assert listed(capsys) == addresses(first + second)


def test_an_instance_without_gpus_needs_slots(cloud, capsys):
    (instance,) = cloud.start("m5.large")
    assert main(["hostfile", cloud.tag]) == 2
    assert f"{instance['InstanceId']} (m5.large) has no GPU" in capsys.readouterr().err
    assert main(["hostfile", cloud.tag, "--slots", "2"]) == 0
    assert capsys.readouterr().out.startswith(f"{instance['PrivateIpAddress']} slots=2 ")


def test_several_zones_get_a_warning_outside_the_hostfile(cloud, capsys):
    cloud.start()
    cloud.start(zone="us-east-1b")
    assert main(["hostfile", cloud.tag]) == 0
    printed = capsys.readouterr()
    assert "us-east-1a, us-east-1b" in printed.err
    assert len(printed.out.splitlines()) == 2


def test_a_failure_names_its_remedy_and_keeps_the_old_hostfile(cloud, tmp_path, capsys, monkeypatch):
    cloud.start()
    (tmp_path / "hostfile").write_text("old slots=8\n")

    def fails(status, words, *options):
        assert main(["hostfile", cloud.tag, "--output", str(tmp_path / "hostfile"), *options]) == status
        assert words in capsys.readouterr().err
        assert (tmp_path / "hostfile").read_text() == "old slots=8\n"

    fails(2, "No running instance in eu-west-1", "--region", "eu-west-1")
    fails(2, "KEY=VALUE", "--tag", "job")
    fails(2, "--region", "--region", "not a region")
    fails(2, "not a regular file", "--output", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.delenv("AWS_DEFAULT_REGION")
        fails(2, "No AWS region")
        patch.setenv("AWS_REGION", "eu-west-1")
        fails(2, "No running instance in eu-west-1")
    for code, status, words in [
        ("UnauthorizedOperation", 2, "ec2:DescribeInstances"),
        ("Unavailable", 1, "Cannot ask"),
    ]:

        def refuse(client, operation, arguments, code=code):
            raise ClientError({"Error": {"Code": code}}, operation)

        monkeypatch.setattr(BaseClient, "_make_api_call", refuse)
        fails(status, words)
