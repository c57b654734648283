"""bitsandbytes, which is an extra."""

import functools
import importlib
import logging
import sys
from typing import Any

from pipetune.general_util.errors import UserError


@functools.cache
def bitsandbytes() -> Any:
    """Its `functional` module.

    On some CPUs the import would fetch code from the hub through `kernels`, for a matmul that is not used here. So
    that package is hidden meanwhile, and the warning about its absence too.
    """
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    hidden, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        logger.disabled = True
        return importlib.import_module("bitsandbytes.functional")
    except ImportError as error:
        raise UserError(f"4-bit weights need bitsandbytes ({error}). Run: pip install 'pipetune[quantize]'") from error
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": hidden} if hidden else {})
