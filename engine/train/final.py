"""Writing final/: the run's result, with its model card."""

import itertools

from pipetune.checkpoint.card.render import card_of_run
from pipetune.checkpoint.card.usage import Form, usage_of
from pipetune.checkpoint.format.file_names import CARD, FINAL
from pipetune.checkpoint.format.reader import StoredFolder
from pipetune.checkpoint.manager import CheckpointManager
from pipetune.engine.backend.base import TrainingEngine
from pipetune.engine.backend.stage_state import weight_files
from pipetune.engine.parallel.layout import Layout
from pipetune.general_util.config.schema import Config
from pipetune.general_util.tracking.metrics_file import METRICS


def write_final(config: Config, layout: Layout, engine: TrainingEngine, checkpoints: CheckpointManager) -> None:
    """Collective. The last weights, or under `early_stopping` the best ones, which then replace the engine's."""
    state, source, rank = engine.run_state, engine.stage_state.source, engine.world.rank
    if (best := state.earlier_best(config)) is not None:
        names = weight_files(source, layout, rank)
        stored = StoredFolder(checkpoints.fetch_best(best, names), set(names))
        engine.load_tensors(stored, source.checkpoint_places(), None)
    files = engine.stage_state.final_files()
    if rank == 0:
        form: Form = "adapter" if source.adapter else "model"
        metrics, record = checkpoints.folder / METRICS, state.to_json() | {"step": best or state.step}
        card = card_of_run(record, metrics if metrics.is_file() else None, form, usage_of(source, form))
        files = itertools.chain(files, [(CARD, card)])
    checkpoints.save_final(state.step, files, best)
    checkpoints.finish()
    what = ("adapter" if source.adapter else "model") + (f" of step {best}" if best else "")
    engine.console.say(f"Done. The {what} is in {checkpoints.folder / FINAL}")
