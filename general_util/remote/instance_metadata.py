"""EC2's instance metadata (version 2), which has the spot notice and the credentials of the instance's role."""

import os
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from pipetune.general_util.errors import PipetuneError

FAULTS = (OSError, HTTPException, ValueError)
_TIMEOUT_SECONDS = 2
_ENDPOINT_VARIABLE = "AWS_EC2_METADATA_SERVICE_ENDPOINT"
_VENDOR = Path("/sys/devices/virtual/dmi/id/sys_vendor")


def endpoint() -> str | None:
    if named := os.environ.get(_ENDPOINT_VARIABLE):
        return named.rstrip("/")
    return None if _is_disabled() else "http://169.254.169.254"


def is_expected() -> bool:
    """Whether the metadata service should answer on this host. Elsewhere its silence is no fault."""
    try:
        return bool(os.environ.get(_ENDPOINT_VARIABLE)) or _VENDOR.read_text().strip() == "Amazon EC2"
    except OSError:
        return False


def has(address: str, path: str) -> bool:
    """Whether the metadata has this entry. Raises one of FAULTS if the service does not say."""
    opener = build_opener(ProxyHandler({}))  # a proxy would answer for its own host
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    with opener.open(
        Request(f"{address}/latest/api/token", headers=lifetime, method="PUT"), timeout=_TIMEOUT_SECONDS
    ) as reply:
        token = {"X-aws-ec2-metadata-token": reply.read().decode()}
    try:
        opener.open(Request(f"{address}/latest/meta-data/{path}", headers=token), timeout=_TIMEOUT_SECONDS).close()
    except HTTPError as error:
        if error.code == 404:
            return False
        raise
    return True


def require_credentials(session: Any) -> None:
    """Raises unless this boto3 session finds credentials, because a client that is made without any keeps none.

    botocore asks the metadata once, for a second, and reports a busy service as it does a missing role. The first
    becomes a PipetuneError, which is worth a retry, and the second stays botocore's NoCredentialsError.
    """
    from botocore.exceptions import NoCredentialsError

    if session.get_credentials() is not None:
        return
    if not _role_may_answer():
        raise NoCredentialsError
    raise PipetuneError(
        "The instance metadata gave no AWS credentials. If that lasts, check the instance's role and, in a container, "
        "the metadata's hop limit."
    )


def _role_may_answer() -> bool:
    if _is_disabled() or not is_expected() or (address := endpoint()) is None:
        return False
    try:
        return has(address, "iam/security-credentials/")
    except HTTPError as error:
        return error.code != 403  # the answer of an instance whose metadata is turned off
    except FAULTS:
        return True


def _is_disabled() -> bool:
    return os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
