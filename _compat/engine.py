"""Released calls that build and run an engine. Imports are late, as in `layout`."""

from typing import Any

from pipetune.checkpoint.format.file_names import REFERENCE

from .arguments import Function, released_form


def _head_loss(config: Any, model_config: Any) -> Any:
    from pipetune.engine.objectives.registry import objective_of

    return objective_of(config).head_loss(model_config)


@released_form()
def build_stage(build: Function, config: Any, layers: Any, layout: Any, world: Any) -> Any:
    return build(config, layers, layout, world, _head_loss(config, layers.model_config))


@released_form()
def load_stage(load: Function, config: Any, source: Any, layout: Any, world: Any, as_a_start: bool = False) -> Any:
    return load(config, source, layout, world, as_a_start, loss=_head_loss(config, source.config))


@released_form()
def reporter(init: Function, self: Any, config: Any, plan: Any, folder: Any, console: Any) -> None:
    init(self, config, plan.state, plan.lr_schedule.total_steps, plan.layout.grid, plan.saved, folder, console)


@released_form()
def throughput_meter(init: Function, self: Any, config: Any, source: Any, plan: Any, world: Any) -> None:
    init(self, config, source, plan.layout.grid, plan.numerics.precision, world)


def build_optimizer(config: Any, groups: list[dict]) -> Any:
    from pipetune.engine.optimizer import OPTIMIZERS

    return OPTIMIZERS[config.optimizer].build(config, groups)


def evaluate(engine: Any, feed: Any, world: Any) -> float | None:
    """Collective. The mean loss on the feed, or None if a stop request cut it short."""
    from pipetune.engine.evaluation.evaluator import sum_over
    from pipetune.engine.pipeline.eval_mode import eval_mode

    with eval_mode(engine.module, world.device):
        totals = sum_over(feed, engine.module, lambda data: data.pairs or data.supervised, world)
    return None if totals is None else totals.sums["loss"] / totals.denominator


def _set_references(self: Any, references: dict[str, Any]) -> None:
    self.objective_files = {REFERENCE: references} if references else {}


references = property(lambda engine: engine.objective_files.get(REFERENCE, {}), _set_references)
