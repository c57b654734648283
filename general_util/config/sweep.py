"""The jobs of a sweep, each with a folder of its own."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from urllib.parse import quote

from pipetune.general_util.errors import UserError

from .composition import expand_sweep
from .loading import ConfigRequest, build_config
from .schema import Config

_LONGEST_NAME = 120  # characters; file systems take 255 bytes


@dataclass(frozen=True)
class SweepJob:
    label: str
    """The overrides that tell it from the others."""
    config: Config


@dataclass(frozen=True)
class Sweep:
    jobs: list[SweepJob]
    folder: str | None
    """The output_dir that holds the jobs' folders. None where the config gives each job its own."""


def plan_sweep(request: ConfigRequest, warn: Callable[[str], object]) -> Sweep:
    """Checks every job's settings before the first runs.

    Where jobs would share output_dir, aws_output_bucket or exp_name, each one's is extended by its label. A label does
    not depend on the job's place in the sweep, so that a sweep with more values finds the jobs that are done.
    """
    primary = request.primary()
    assert primary
    jobs: list[SweepJob] = []
    warnings: dict[str, None] = {}
    for overrides, swept in expand_sweep(primary, request.overrides):
        label = ",".join(sorted(each.lstrip("+") for each in swept))
        try:
            config = build_config(replace(request, overrides=overrides), warnings.setdefault)
        except UserError as error:
            raise UserError(f"In the job {label}: {error}" if label else str(error)) from None
        if any(job.label == label for job in jobs):
            raise UserError(f"The sweep has {label} twice. Remove one.")
        config.require("output_dir")
        jobs.append(SweepJob(label, config))
    for text in warnings:
        warn(text)
    folders = {job.config.output_dir for job in jobs}
    for key in ("output_dir", "aws_output_bucket", "exp_name"):
        values = [value.rstrip("/") for job in jobs if (value := getattr(job.config, key))]
        if len(set(values)) < len(values) or (len(jobs) == 1 and jobs[0].label):
            jobs = [_extended(job, key) for job in jobs]
    return Sweep(jobs, folders.pop() if len(folders) == 1 and jobs[0].label else None)


def _extended(job: SweepJob, key: str) -> SweepJob:
    if not (value := getattr(job.config, key)):
        return job
    name = quote(job.label, safe="=,")
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return replace(job, config=job.config.with_settings(**{key: f"{value.rstrip('/')}/{name}"}))
