"""The card of an export: that of its source, or one from what the source's run has recorded."""

from contextlib import suppress
from pathlib import Path

from pipetune.checkpoint.format.file_names import CARD, CHOICE, MANIFEST, STATE, checkpoint_name, is_run_folder
from pipetune.checkpoint.format.lineage import newest
from pipetune.checkpoint.format.manifest import Damaged, Manifest
from pipetune.checkpoint.open_model import VerifiedFiles
from pipetune.checkpoint.store.inventory import Choice
from pipetune.general_util.errors import UserError
from pipetune.general_util.tracking.metrics_file import METRICS
from pipetune.models.io.files import LocalFiles, ModelFiles
from pipetune.models.io.remote import HubFiles, S3Files
from pipetune.models.source import ModelSource

from .render import Form, as_merged, card_of_run, card_without_run, is_ours


def card_of_export(source: ModelSource, as_adapter: bool, scratch: Path) -> bytes:
    """Another tool's card is never copied, since it may name private paths."""
    files = source.adapter.stored.files if source.adapter and source.adapter.stored else source.files
    form: Form = "adapter" if as_adapter else "merged" if source.adapter else "model"
    if CARD in files.origin.names:
        text = files.origin.path(CARD).read_text(encoding="utf-8", errors="replace")  # The user may have edited it.
        if is_ours(text):
            return (as_merged(text) if form == "merged" else text).encode()
    if isinstance(files, VerifiedFiles) and (step := files.manifest.step) is not None:
        run = _run_that_led_to(files, step, scratch)
        metrics = run.path(METRICS) if run and METRICS in run.names else None
        if STATE in files.names:
            return card_of_run(files.json(STATE), metrics, form)
        if (
            run and (state := f"{checkpoint_name(step)}/{STATE}") in run.names
        ):  # An earlier release's final/ has no card.
            return card_of_run(run.json(state), metrics, form)
    hub_id = source.files.where if isinstance(source.files.origin, HubFiles) else None
    return card_without_run(hub_id, form, source.key_mapping.is_wrapper)


def _run_that_led_to(files: VerifiedFiles, step: int, scratch: Path) -> ModelFiles | None:
    """The folder around a save, if its metrics are the save's. They are not once the run has gone back before it."""
    run: ModelFiles
    try:
        if isinstance(files.origin, LocalFiles) and is_run_folder((folder := files.origin.folder.resolve()).name):
            run = LocalFiles(folder.parent)
        elif isinstance(files.origin, S3Files) and is_run_folder((parts := files.where.rstrip("/").rpartition("/"))[2]):
            run = S3Files(parts[0], scratch / "run")
        else:
            return None
        histories = [files.manifest.history]
        for name in run.names:
            if name.partition("/")[2] == MANIFEST and is_run_folder(name.partition("/")[0]):
                with suppress(Damaged):
                    histories.append(Manifest.parse(run.path(name).read_bytes(), name).history)
        if CHOICE in run.names and (choice := Choice.parse(run.path(CHOICE).read_bytes())):
            histories.append(choice.history)
    except UserError:  # The user may have access to the save alone. The card then says that no metrics were found.
        return None
    is_foreign = any(
        files.manifest.history.rivals(other) and other.rivals(files.manifest.history) for other in histories
    )
    return run if not is_foreign and newest(histories).includes(files.manifest.history, step) else None
