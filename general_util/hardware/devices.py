"""Choosing and setting up a process's device. torch is imported late, so that a host without GPUs answers at once."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from pipetune.general_util.errors import UserError, one_line
from pipetune.general_util.text import counted

if TYPE_CHECKING:
    import torch

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
NVIDIA_SMI_SECONDS = 60
P2P_CHANNELS = 4
CPU_ADVICE = "To run on the CPU, set device=cpu."


def set_cuda_defaults() -> None:
    """Sets defaults for torch's and NCCL's environment variables. Call it before torch is imported."""
    # A posted receive spins on one SM for each channel, and NCCL would take up to 32.
    os.environ.setdefault("NCCL_MAX_P2P_NCHANNELS", str(P2P_CHANNELS))
    # Every micro-batch has another length, which fragments segments of a fixed size.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def usable_gpus(setting: str, host: str) -> int:
    """The number of GPUs to run on under the `device` setting. 0 means the CPU, and is never a fallback."""
    if setting == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        if setting == "cuda":
            raise UserError(f"{host} hides its GPUs with CUDA_VISIBLE_DEVICES={visible}, but device=cuda. Unset it.")
        return 0
    installed = _installed_gpus()
    has_driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    if not (installed or has_driver or setting == "cuda"):
        return 0
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if installed:
        raise UserError(f"{host} has {installed}, which torch cannot use: {_why_no_cuda()} {CPU_ADVICE}")
    if setting == "cuda":
        raise UserError(f"{host} has no GPU, but device=cuda. {CPU_ADVICE}")
    return 0


def take_gpu(index: int, host: str) -> "torch.device":
    """Makes this GPU the current one, and tests it with a kernel, because torch also lists GPUs that it cannot use."""
    import torch

    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise UserError(
            f"{host} has a GPU on which torch {torch.__version__} cannot run, number {index}: {one_line(error)} "
            f"Check with nvidia-smi that it is free, and install a build of torch that supports it. {CPU_ADVICE}"
        ) from error
    # cuDNN builds a plan for each new shape, and each example or generated token brings one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def device_name(device: "torch.device") -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _installed_gpus() -> str | None:
    """A description of the host's NVIDIA GPUs, or None. The PCI bus also shows those without a working driver."""
    if program := shutil.which("nvidia-smi"):
        command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS)
        except subprocess.TimeoutExpired:
            return "an NVIDIA driver that does not answer"
        if answer.returncode == 0 and (lines := answer.stdout.strip().splitlines()):
            name, _, driver = lines[0].rpartition(", ")
            return f"{len(lines)} x {name} with driver {driver}"
    count = sum(
        (device / "vendor").read_text().strip() == NVIDIA_VENDOR
        and (device / "class").read_text().startswith(DISPLAY_CLASS)
        for device in PCI_DEVICES.glob("*")
    )
    return f"{counted(count, 'NVIDIA GPU')} that nvidia-smi does not show" if count else None


def _why_no_cuda() -> str:
    import torch

    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build."
    try:
        torch.cuda.init()
        cause = "it sees no device."
    except RuntimeError as error:
        cause = one_line(error)
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        cause += f" CUDA_VISIBLE_DEVICES is {visible}."
    return (
        f"{cause} torch {torch.__version__} is built for CUDA {torch.version.cuda}. Install a driver for that, or a "
        "build of torch for the driver's CUDA. A container must be given the GPUs."
    )
