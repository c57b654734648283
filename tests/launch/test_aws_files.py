"""launch/aws: the policy on a server that enforces it, and the scripts with stand-ins for Slurm and the installers."""

import copy
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile

import boto3
import pytest

from pipetune.checkpoint.format.file_names import CHOICE
from pipetune.general_util.errors import PipetuneError
from pipetune.general_util.remote.s3 import S3Folder
from pipetune.launch.control.rank_env import RankEnv, read_rank_env
from support import ranks
from support.commands import REPOSITORY, Command
from support.metadata import metadata_server
from support.s3 import moto, need

AWS = REPOSITORY / "launch" / "aws"


def s3_statements(s3):
    statements = json.loads((AWS / "iam-policy.json").read_text().replace("BUCKET", s3.bucket))["Statement"]
    return [statement for statement in statements if statement["Action"][0].startswith("s3:")]


def credentials(s3, statements):
    """Temporary ones, which MinIO holds to the policy."""
    need("minio")
    session = boto3.Session(s3.env["AWS_ACCESS_KEY_ID"], s3.env["AWS_SECRET_ACCESS_KEY"])
    granted = session.client("sts", endpoint_url=s3.env["AWS_ENDPOINT_URL"]).assume_role(
        RoleArn="arn:aws:iam::000000000000:role/pipetune",
        RoleSessionName="pipetune",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}),
    )["Credentials"]
    return {
        "AWS_ACCESS_KEY_ID": granted["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": granted["SecretAccessKey"],
        "AWS_SESSION_TOKEN": granted["SessionToken"],
    }


@pytest.mark.slow
def test_the_policy_lets_a_run_load_save_prune_and_resume(s3, settings, tied):
    s3.put("data/train.jsonl", settings["train_file"].read_bytes())
    env = s3.env | credentials(s3, s3_statements(s3))
    settings |= dict(
        model_name_or_path=s3.put_folder(tied, "models/tiny"),
        train_file=f"{s3.address}/data/train.jsonl",
        aws_output_bucket=f"{s3.address}/runs/one",
        save_total_limit=1,
    )
    ranks.train(1, env=env, max_steps=1, **settings)
    shutil.rmtree(settings["output_dir"])
    result = ranks.train(1, env=env, max_steps=2, **settings).ended_with(0, "Resuming from s3://")
    assert "warning" not in result.output
    manifests = [key for key in s3.keys("runs/") if key.endswith("manifest.json")]
    assert manifests == ["runs/one/checkpoint-2/manifest.json", "runs/one/final/manifest.json"]


def use_s3(s3, folder):
    run = S3Folder(f"{s3.address}/runs/one")
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key="runs/one/cut-short")
    run.abort_uploads(["cut-short"])
    assert run.read("absent") is None
    run.write("small", b"")
    run.upload(["file"], folder)
    run.copy(["file"], run / "aside")
    (run / "aside").download(["file"], folder / "back")
    run.delete(["small", "file", "aside/file"])
    assert S3Folder(f"{s3.address}/models").read_part("file", 0, 1) == b"m"
    assert S3Folder(f"{s3.address}/data").read("file") == b"data"


@pytest.mark.slow
def test_the_policy_allows_files_in_several_parts(s3, mover, tmp_path, monkeypatch):
    s3.put("models/file", b"model")
    s3.put("data/file", b"data")
    (tmp_path / "file").write_bytes(bytes({"s5cmd": 51, "boto3": 9}[mover] * 2**20))
    for name, value in credentials(s3, s3_statements(s3)).items():
        monkeypatch.setenv(name, value)
    use_s3(s3, tmp_path)
    assert s3.keys() == ["data/file", "models/file"]
    for outside in ("models", "data", "elsewhere"):
        with pytest.raises(PipetuneError, match="denied"):
            S3Folder(f"{s3.address}/{outside}").write("file", b"")


@pytest.mark.slow
def test_each_action_of_the_policy_is_needed(s3, tmp_path, monkeypatch):
    s3.put("models/file", b"model")
    s3.put("data/file", b"data")
    (tmp_path / "file").write_bytes(b"small")
    monkeypatch.setenv("PIPETUNE_S3_MOVER", "boto3")
    whole = s3_statements(s3)
    for place, action in [(place, action) for place, statement in enumerate(whole) for action in statement["Action"]]:
        statements = copy.deepcopy(whole)
        statements[place]["Action"].remove(action)
        with monkeypatch.context() as patch:
            for name, value in credentials(s3, [one for one in statements if one["Action"]]).items():
                patch.setenv(name, value)
            with pytest.raises(PipetuneError, match="denied"):
                use_s3(s3, tmp_path)


@pytest.mark.slow
def test_the_lifecycle_rule_is_well_formed_and_expires_no_current_file():
    rules = json.loads((AWS / "lifecycle.json").read_text())
    with moto() as server:
        client = server.client()
        client.create_bucket(Bucket="bucket")
        client.put_bucket_lifecycle_configuration(Bucket="bucket", LifecycleConfiguration=rules)
        (rule,) = client.get_bucket_lifecycle_configuration(Bucket="bucket")["Rules"]
    assert rule["Expiration"] == {"ExpiredObjectDeleteMarker": True}
    assert rule["NoncurrentVersionExpiration"] and rule["AbortIncompleteMultipartUpload"]


@pytest.fixture
def programs(tmp_path):
    """Writes stand-ins, each of which notes its arguments in `calls`, and returns the environment that finds them."""

    def write(**bodies):
        (tmp_path / "bin").mkdir(exist_ok=True)
        for name, body in bodies.items():
            path = tmp_path / "bin" / name.replace("_", "-")
            path.write_text(f'#!/bin/bash\necho "${{0##*/}} $*" >> "$HERE/calls"\n{body}\n')
            path.chmod(0o755)
        return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "HERE": tmp_path}

    return write


SRUN = """while [[ $1 == --* ]]; do shift; done
for task in 0 1 2 3; do SLURM_PROCID=$task SLURM_LOCALID=$((task % 2)) SLURM_NODEID=$((task / 2)) "$@"; done"""
SLURM = dict(SLURM_JOB_ID=77, SLURM_JOB_NODELIST="gpu-[1-2]", SLURM_NTASKS=4, SLURM_JOB_NUM_NODES=2)
SCONTROL = "printf 'gpu-1\\ngpu-2\\n'"


def sbatch(env, *arguments):
    return Command("bash", AWS / "train.sbatch", *arguments, env=env | SLURM | {"SLURM_SUBMIT_DIR": env["HERE"]})


@pytest.mark.parametrize("restarts", [0, 1])
def test_slurm_tasks_become_ranks_with_the_users_settings(restarts, programs, tmp_path, monkeypatch):
    python = 'env -0 > "$HERE/env-$RANK"; printf "%s\\0" "$@" > "$HERE/arguments"'
    env = programs(srun=SRUN, scontrol=SCONTROL, python=python) | {"SLURM_RESTART_COUNT": restarts}
    settings = ["exp_notes=a b; $HOME * 'c'", "resume=null"]
    sbatch(env, "my run", *settings).ends_with(0)
    expected = ["pipetune.trainer_pipe", "output_dir=my run", *settings, *["resume=auto"] * restarts, ""]
    assert (tmp_path / "arguments").read_text().split("\0")[3:] == expected
    with monkeypatch.context() as patch:
        variables = dict(entry.split("=", 1) for entry in (tmp_path / "env-2").read_text().split("\0") if entry)
        patch.setattr(os, "environ", variables | {"PIPETUNE_HOST": "gpu-2"})
        assert read_rank_env() == RankEnv(2, 4, 0, 2, "1", "gpu-2", "gpu-1", 29500)
    sbatch(env, *settings).ends_with(2, "OUTPUT_DIR")


@pytest.mark.parametrize(
    ("out_of_time", "status", "requeued"), [(True, 75, True), (True, 0, False), (False, 75, False)]
)
def test_slurm_requeues_a_job_that_stopped_for_its_time_limit(out_of_time, status, requeued, programs, tmp_path):
    srun = "[[ $* != *spot_notice ]] || exit 0; echo started; "
    srun += f"until [[ -e $HERE/stop ]]; do sleep 0.05; done; exit {status}"
    with sbatch(
        programs(srun=srun, scontrol=SCONTROL, squeue="echo RUNNING", pipetune='touch "$HERE/stop"'), "run"
    ) as job:
        job.wait_for_text("started")
        if out_of_time:
            job.process.send_signal(signal.SIGUSR1)
        else:
            (tmp_path / "stop").touch()
        job.ends_with(status)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert ("pipetune stop run" in calls, "scontrol requeue 77" in calls) == (out_of_time, requeued)


@pytest.fixture
def attempt(programs, tmp_path):
    """Runs the script once, with ranks that do `ranks`. Returns whether it requeued, and whether with resume=auto."""

    def run(status, number=0, ranks=":", state="RUNNING", **env):
        srun = f'[[ $* != *spot_notice ]] || exec {sys.executable} "${{@: -3}}"; {ranks}; exit {status}'
        env |= programs(srun=srun, scontrol=SCONTROL, squeue=f"echo {state}") | {"SLURM_RESTART_COUNT": number}
        (tmp_path / "calls").write_text("")
        sbatch(env, tmp_path / "my run", "resume=null").ends_with(status)
        calls = (tmp_path / "calls").read_text()
        return "scontrol requeue 77" in calls, "resume=auto" in calls

    return run


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, True), (2, False), (127, False), (137, True)])
def test_slurm_requeues_a_fault_but_no_mistake(attempt, status, requeued):
    assert attempt(status)[0] == requeued


def test_slurm_does_not_requeue_a_cancelled_job(attempt):
    assert not attempt(143, state="COMPLETING")[0]


def test_slurm_tells_a_spot_notice_from_the_users_stop(attempt, tmp_path):
    with metadata_server(tmp_path / "notice") as server:
        assert not attempt(75, **server.env)[0]
        server.notice.touch()
        assert attempt(75, **server.env)[0]
        assert not attempt(75, 1, PIPETUNE_MAX_RESTARTS=1, **server.env)[0]


def test_slurm_restarts_are_bounded_and_time_limits_do_not_count(attempt, programs, tmp_path):
    (tmp_path / "slurm-77.restarts").write_text("".join(f"{number} time-limit training\n" for number in range(9)))
    assert [attempt(1, 9 + number, PIPETUNE_MAX_RESTARTS=2)[0] for number in range(3)] == [True, True, False]
    sbatch(programs() | {"PIPETUNE_MAX_RESTARTS": "many"}, "run").ends_with(2, "PIPETUNE_MAX_RESTARTS is 'many'")


def test_slurm_does_not_requeue_what_it_cannot_count(attempt, tmp_path):
    (tmp_path / "slurm-77.restarts").mkdir()
    assert not attempt(1)[0]


def test_slurm_keeps_the_users_resume_until_training_has_begun(attempt):
    begin = f'mkdir "$HERE/my run"; echo chosen > "$HERE/my run/{CHOICE}"'
    assert [attempt(1, 0), attempt(1, 1, begin), attempt(1, 2), attempt(1, 3)] == [
        (True, False),
        (True, False),
        (True, True),
        (True, True),
    ]


def test_efa_settings_keep_the_users_own_and_can_be_sourced_twice():
    script = 'source "$0"; first=$(env); source "$0"; [[ $first == "$(env)" ]]; env'
    env = {"PATH": os.environ["PATH"], "NCCL_DEBUG": "INFO", "LD_LIBRARY_PATH": "/own"}
    output = subprocess.check_output(["bash", "-euc", script, AWS / "efa.sh"], env=env, text=True)
    found = dict(line.split("=", 1) for line in output.splitlines())
    assert (found["FI_PROVIDER"], found["NCCL_DEBUG"]) == ("efa", "INFO")
    assert found["LD_LIBRARY_PATH"].split(":")[-1] == "/own"


def test_node_set_up_installs_in_order_and_only_the_s5cmd_that_it_knows(programs, tmp_path):
    checkout, prefix = tmp_path / "check out", tmp_path / "pre fix"
    script = shutil.copytree(AWS, checkout / "launch" / "aws") / "setup-node.sh"
    (checkout / "constraints.txt").touch()
    env = programs(
        uname="echo x86_64",
        nvidia_smi="",
        apt_get="",
        pip="",
        nvcc="",
        s5cmd="",
        python3='[[ $2 != venv ]] || { mkdir -p "$3/bin"; cp "$HERE/bin/pip" "$3/bin"; cp "$0" "$3/bin/python"; }',
        curl='until [[ $1 == --output ]]; do shift; done; cp "$HERE/download" "$2"',
    ) | {"PYTHON": "python3", "CUDA_HOME": tmp_path}
    with tarfile.open(tmp_path / "download", "w:gz") as archive:
        archive.add(tmp_path / "bin" / "s5cmd", "s5cmd")

    Command(script, "--prefix", prefix, env=env).ends_with(2, "does not match its checksum")
    assert not (prefix / "bin" / "s5cmd").exists()

    before, _, rest = script.read_text().partition("S5CMD_SHA256=")
    checksum = hashlib.sha256((tmp_path / "download").read_bytes()).hexdigest()
    script.write_text(f"{before}S5CMD_SHA256={checksum}{rest[len(checksum) :]}")
    Command(script, "--prefix", prefix, env=env).ends_with(0, "Done.")
    assert os.access(prefix / "bin" / "s5cmd", os.X_OK)
    assert (prefix / "efa.sh").read_text() == (AWS / "efa.sh").read_text()
    installs = [line for line in (tmp_path / "calls").read_text().splitlines() if line.startswith("pip install")]
    assert [line.split()[-1].split("/")[-1] for line in installs] == ["torch", "source[gpu]"]
    Command(script, "--prefix", prefix, "--no-flash-attn", env=env).ends_with(0, "Done.")
    assert "flash" not in (tmp_path / "calls").read_text()
    Command(script, "--prefix", prefix, "--flash-attn", env=env).ends_with(0, "Done.")
    assert "--no-build-isolation flash-attn==2.8.3.post2" in (tmp_path / "calls").read_text()
    Command(script, "--prefix", prefix, "--flash-attn", env=env | {"CUDA_HOME": checkout}).ends_with(2, "CUDA_HOME")
