"""Finding cuDNN's front end and the three generations of flash-attn, which have other modules, GPUs and options."""

import importlib
from collections.abc import Callable, Container
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from pipetune.general_util.errors import one_line

from . import cudnn

NOT_INSTALLED = "it is not installed."


@dataclass(frozen=True)
class Package:
    module: str
    majors: Container[int]  # of the compute capabilities on which it has a backward pass
    gpus: str  # the same in words
    has_dropout: bool = False
    distribution: str | None = None  # where another generation has a module of the same name
    name_of_function: str = "flash_attn_varlen_func"

    def function(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(self.module), self.name_of_function)

    def import_obstacle(self) -> str | None:
        try:
            if self.distribution:
                metadata.version(self.distribution)
            # Generation 4 alone leaves `flash_attn` an empty namespace package.
            return None if hasattr(importlib.import_module(self.module), self.name_of_function) else NOT_INSTALLED
        except metadata.PackageNotFoundError:
            return NOT_INSTALLED
        except Exception as error:  # a build for another torch or CUDA raises anything
            is_absent = isinstance(error, ModuleNotFoundError) and f"{self.module}.".startswith(f"{error.name}.")
            return NOT_INSTALLED if is_absent else f"it cannot be imported: {one_line(error)}"


FLASH_2 = Package("flash_attn", range(8, 13), "an Ampere GPU or a newer one", has_dropout=True)
FLASH_3 = Package("flash_attn_interface", (9,), "a Hopper GPU")
FLASH_4 = Package("flash_attn.cute", range(9, 13), "a Hopper or Blackwell GPU", distribution="flash-attn-4")
CUDNN = Package(cudnn.MODULE, (9, 10), "a Hopper or data-centre Blackwell GPU", name_of_function=cudnn.FUNCTION)
