"""The settings that depend on the device: number format, ZeRO stage and attention kernel."""

from dataclasses import dataclass

import torch
from deepspeed.accelerator import get_accelerator

from ..general_util.config import Config
from ..general_util.distributed import World
from ..general_util.errors import UserError
from ..general_util.hardware import Gpu
from ..models.attention import Kernel, choose_kernel, per_example_sdpa, torch_varlen
from ..models.source import ModelSource

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Arithmetic:
    precision: str
    zero_stage: int
    kernel: Kernel

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def attends_per_example(self) -> bool:
        return self.kernel is per_example_sdpa

    def describe(self) -> str:
        return f"{self.precision}, ZeRO stage {self.zero_stage}, attention by {self.kernel.__name__}"


def choose_arithmetic(config: Config, source: ModelSource, world: World, replicas: int) -> Arithmetic:
    """Collective: with mixed devices, all ranks take what the least able one can run."""
    on_gpu = world.device.type == "cuda"
    has_bf16 = all(world.channel.gather(not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)))
    precision = _precision(config, on_gpu, has_bf16, get_accelerator().is_fp16_supported())
    kernel = choose_kernel(config.attention, source.config, world.device, DTYPES[precision])
    return Arithmetic(precision, _zero_stage(config, precision, replicas), kernel)


def expected_arithmetic(config: Config, gpu: Gpu | None, replicas: int) -> Arithmetic:
    """On a device that need not be here."""
    is_recent = gpu is not None and gpu.tf32 is not None
    precision = _precision(config, gpu is not None, is_recent or gpu is None, has_fp16=gpu is not None)
    kernel = torch_varlen if is_recent and precision != "fp32" else per_example_sdpa
    return Arithmetic(precision, _zero_stage(config, precision, replicas), kernel)


def _precision(config: Config, on_gpu: bool, has_bf16: bool, has_fp16: bool) -> str:
    precision: str = config.precision
    if precision == "auto":
        precision = "fp32" if not on_gpu else "bf16" if has_bf16 else "fp16"
    if precision == "bf16" and not has_bf16:
        raise UserError("precision=bf16 needs Ampere GPUs or newer ones. Use precision=fp16.")
    if precision == "fp16" and not has_fp16:
        raise UserError("precision=fp16 is not supported on this device. Use precision=fp32 or bf16.")
    if precision != "fp32" and config.zero_stage == 0:
        raise UserError(
            f"zero_stage=0 cannot train in {precision}: DeepSpeed adds up gradients in fp32 only with ZeRO. "
            "Remove zero_stage=0, or set precision=fp32."
        )
    return precision


def _zero_stage(config: Config, precision: str, replicas: int) -> int:
    wants_zero = precision != "fp32" or config.offload_optimizer or replicas > 1
    return int(wants_zero) if config.zero_stage == "auto" else config.zero_stage
