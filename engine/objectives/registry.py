"""The objectives, by the value of the `objective` setting."""

from pipetune.general_util.config.schema import Config

from .base import Objective
from .dpo.objective import Dpo
from .sft import Sft

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo}


def objective_of(config: Config) -> Objective:
    return OBJECTIVES[config.objective](config)
