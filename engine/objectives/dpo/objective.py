"""DPO as an objective: the mean over a step's pairs, against a reference model that is scored once beforehand."""

from functools import partial
from typing import Any

from safetensors.torch import load_file

from pipetune.checkpoint.format.file_names import REFERENCE, STATE
from pipetune.checkpoint.format.reader import StoredFolder
from pipetune.checkpoint.format.safetensors_writer import Content
from pipetune.checkpoint.open_model import open_reference_model
from pipetune.engine.objectives.base import Objective, Preparation
from pipetune.engine.pipeline.data_feed import StepData
from pipetune.general_util.errors import UserError
from pipetune.models.arch.families import final_cap
from pipetune.models.source import ModelSource

from .loss import PreferenceLoss
from .reference import References, attach_references, check_same_tokens

REFERENCE_SETTING = "dpo.reference"


class Dpo(Objective):
    loss_settings = ("dpo.beta",)

    def head_loss(self, model_config: Any) -> PreferenceLoss:
        return PreferenceLoss(self.config.dpo.beta, final_cap(model_config))

    def denominator(self, data: StepData) -> int:
        return data.pairs

    def prepare_training(
        self, run: Preparation, model_record: dict[str, Any], resumed: StoredFolder | None
    ) -> dict[str, Content]:
        """A resumed run takes its checkpoint's scores, whatever has become of the reference model."""
        known = {key: resumed.tensor(REFERENCE, key) for key in resumed.shapes(REFERENCE)} if resumed else {}
        name = self.config.dpo.reference
        if not name:
            model_record.pop("reference", None)
        elif model_record.get("reference", {}).get("name") != name:
            model_record["reference"] = {"name": name}
        return {REFERENCE: self._attach(run, name, known, model_record.get("reference", model_record))}

    def prepare_evaluation(self, run: Preparation) -> None:
        """Unless dpo.reference names a model, a checkpoint is held against its own run's reference."""
        source, name, known, identity = run.source, self.config.dpo.reference, {}, None
        files = source.adapter.stored.files if source.adapter and source.adapter.stored else source.files
        if not name and REFERENCE in files.names:
            with run.world.no_stall_timeout():
                state, known = files.json(STATE), load_file(files.path(REFERENCE))
            named = state["data"].get(REFERENCE_SETTING)
            identity = state["model"].get("reference", {"name": named}) if named else state["model"]
            name = identity.get("location", identity["name"])
        if not name:
            raise UserError(
                f"{source.name} is no checkpoint of a DPO run, so its reference is not known. Set dpo.reference."
            )
        self._attach(run, name, known, identity)

    def files_to_resume(self, saved_data: dict[str, Any]) -> list[str]:
        return [REFERENCE] if saved_data.get(REFERENCE_SETTING) == self.config.dpo.reference else []

    def data_settings(self) -> dict[str, Any]:
        return {REFERENCE_SETTING: self.config.dpo.reference} if self.config.dpo.reference else {}

    def other_models(self, source: ModelSource) -> dict[str, str]:
        return {"DPO's reference": self.config.dpo.reference or source.location}

    def _attach(
        self, run: Preparation, name: str | None, known: References, identity: dict[str, Any] | None
    ) -> References:
        open_reference = partial(self._open_reference, name, run.source)
        return attach_references(self.config, run.feeds, known, open_reference, run.world, run.console, identity)

    def _open_reference(self, name: str | None, trained: ModelSource) -> ModelSource:
        """Without a name, it is the model that the run starts from."""
        if not name:
            return trained
        return check_same_tokens(open_reference_model(self.config, name, keep_rows=trained.has_surplus_tokens), trained)
