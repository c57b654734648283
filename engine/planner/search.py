"""Every layout that a cluster allows for a model, each with its forecast."""

from dataclasses import dataclass
from typing import Any

from pipetune.engine.parallel.workload import Workload
from pipetune.engine.precision import expected_numerics
from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.models.source import ModelSource

from .auto import badness, fit
from .cluster import Cluster
from .device_speed import DeviceSpeed
from .forecast import Forecast, Forecaster
from .grids import possible_grids, possible_schedules


@dataclass(frozen=True)
class Option:
    settings: dict[str, Any]  # what `pipetune train` needs to take this option
    forecast: Forecast

    @property
    def tokens_per_second(self) -> float:
        return self.forecast.tokens / self.forecast.seconds


def list_options(
    config: Config, source: ModelSource, cluster: Cluster, workload: Workload, measured: DeviceSpeed | None = None
) -> list[Option]:
    """The options, first the fastest that fits within the budget. Settings that the config gives are kept."""
    ranks = len(cluster.hosts)

    def option(**settings: Any) -> Option:
        changed = config.with_settings(**settings)
        (grid,) = possible_grids(changed, source, list(cluster.hosts))
        numerics = expected_numerics(changed, cluster.gpu, grid.replicas)
        return Option(settings, fit(Forecaster(changed, source, numerics, cluster, workload, measured), grid))

    def with_remedies(plain: Option) -> Option:
        chosen = plain
        if chosen.forecast.excess and cluster.gpu and not config.offload_optimizer and config.zero_stage != 0:
            chosen = option(**chosen.settings, offload_optimizer=True)
        if not chosen.forecast.fits and not config.save_blocking and not (chosen.forecast.excess and cluster.gpu):
            chosen = option(**chosen.settings, save_blocking=True)
        return chosen if chosen.forecast.fits else min(plain, chosen, key=lambda each: each.forecast.excess)

    options = [with_remedies(option(**shape)) for shape in _shapes(config, source.layer_count, ranks)]
    if not options:
        raise UserError(f"No number of stages that divides {ranks} rank(s) suits this schedule and partition.")
    return sorted(options, key=lambda each: (not each.forecast.fits, *_per_token(each)))


def _per_token(option: Option) -> tuple[float, float]:
    """The sort key. It counts seconds per token, as gradient_accumulation_steps ties a step's size to the layout."""
    shortage, seconds = badness(option.forecast)
    return shortage, seconds / option.forecast.tokens


def _shapes(config: Config, layers: int, ranks: int) -> list[dict[str, Any]]:
    """The pairs of num_stages and schedule to try."""
    if config.num_stages and config.schedule != "auto":  # tried even if it cannot work, so that the refusal says why
        return [{"num_stages": config.num_stages, "schedule": config.schedule}]
    dividing = [stages for stages in range(1, min(ranks, layers) + 1) if ranks % stages == 0]
    return [
        {"num_stages": stages, "schedule": schedule}
        for stages in ([config.num_stages] if config.num_stages else dividing)
        for schedule in possible_schedules(config, stages, layers)
    ]
