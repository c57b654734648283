"""Every layout that a machine allows for a model, each with its forecast."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipetune.engine.parallel.layout import plan_grid
from pipetune.engine.parallel.workload import Workload
from pipetune.engine.precision import expected_numerics
from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.models.source import ModelSource

from .auto import fit, rank
from .cluster import Cluster
from .device_speed import DeviceSpeed
from .forecast import Forecast, Forecaster


@dataclass(frozen=True)
class Option:
    settings: dict[str, Any]  # that `pipetune train` needs for it
    forecast: Forecast

    @property
    def tokens_per_second(self) -> float:
        return self.forecast.tokens / self.forecast.seconds


def list_options(
    config: Config, source: ModelSource, machine: Cluster, workload: Workload, measured: DeviceSpeed | None = None
) -> list[Option]:
    """The fastest that fits with room to spare comes first. What the config sets is kept."""
    ranks = len(machine.hosts)

    def option(**settings: Any) -> Option:
        changed = config.model_copy(update=settings)
        grid = plan_grid(changed, source, list(machine.hosts))
        arithmetic = expected_numerics(changed, machine.gpu, grid.replicas)
        return Option(settings, fit(Forecaster(changed, source, arithmetic, machine, workload, measured), grid))

    def with_remedies(plain: Option) -> Option:
        chosen = plain
        if chosen.forecast.excess and machine.gpu and not config.offload_optimizer and config.zero_stage != 0:
            chosen = option(**chosen.settings, offload_optimizer=True)
        if not chosen.forecast.fits and not config.save_blocking and not (chosen.forecast.excess and machine.gpu):
            chosen = option(**chosen.settings, save_blocking=True)
        return chosen if chosen.forecast.fits else min(plain, chosen, key=lambda each: each.forecast.excess)

    options = [with_remedies(option(**shape)) for shape in _shapes(config, source.layer_count, ranks)]
    if not options:
        raise UserError(f"No number of stages that divides {ranks} rank(s) suits this schedule and partition.")
    return sorted(options, key=lambda each: (not each.forecast.fits, *_per_token(each)))


def _per_token(option: Option) -> tuple[float, float]:
    """gradient_accumulation_steps makes a step's size depend on the layout."""
    shortage, seconds = rank(option.forecast)
    return shortage, seconds / option.forecast.tokens


def _shapes(config: Config, layers: int, ranks: int) -> Iterator[dict[str, Any]]:
    dividing = [stages for stages in range(1, min(ranks, layers) + 1) if ranks % stages == 0]
    for stages in [config.num_stages] if config.num_stages else dividing:
        for schedule in [config.schedule] if config.schedule != "auto" else ["1f1b", "zero_bubble"][:stages]:
            pieces = stages * (1 if schedule == "1f1b" else 2)
            possible = pieces <= layers if config.partition == "auto" else pieces == len(config.partition)
            # With all of it given, the user should hear what is wrong.
            if possible or (config.num_stages and config.schedule != "auto"):
                yield {"num_stages": stages, "schedule": schedule}
