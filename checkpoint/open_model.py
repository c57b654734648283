"""From `model_name_or_path` to a model: where its files are, in which layout, and whether they are whole."""

import os
import posixpath
import re
from pathlib import Path

from pipetune.checkpoint.format.deepspeed_layers import deepspeed_weights, holds_layer_files
from pipetune.checkpoint.format.manifest import MANIFEST, Damaged, Manifest, is_ours
from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.general_util.files import cache_root
from pipetune.general_util.remote.hub import is_hub_id
from pipetune.general_util.text import some_of
from pipetune.models.arch import param_names as naming
from pipetune.models.arch.hf_config import check_rope_is_fixed, parse_config
from pipetune.models.arch.param_names import CONFIG, INDEX
from pipetune.models.io.files import Header, LocalFiles, ModelFiles
from pipetune.models.io.remote import HubFiles, S3Files
from pipetune.models.io.weights import Weights, hugging_face_weights
from pipetune.models.lora.peft_format import ADAPTER_CONFIG, base_of, is_adapter
from pipetune.models.source import ModelSource

CHECKPOINT = re.compile(r"checkpoint-(\d+)")
SCRATCH_HINT = " To train from random weights, set from_scratch=true."


def open_model(config: Config, downloads: Path | None = None, keep_rows: bool = False) -> ModelSource:
    """The model that a run starts from. Its weights are neither read nor fetched until they are asked for."""
    cache = downloads or cache_root(config.cache_dir) / "models"
    files, adapter_files = open_with_base(config.require("model_name_or_path"), cache, config.lora.base)
    source = ModelSource(
        files,
        None if config.from_scratch else find_weights(files, SCRATCH_HINT),
        extended_vocab=config.extended_vocab,
        chat_template=config.chat_template,
        seed=config.seed,
        lora=config.lora,
        adapter_files=adapter_files,
        eos_token=config.eos_token,
        keep_rows=keep_rows,
    )
    check_rope_is_fixed(source.config, config.max_seq_length, source.name)
    return source


def open_reference_model(config: Config, name: str, keep_rows: bool = False) -> ModelSource:
    """Another model than the run's, which therefore has none of its lora settings but, at need, the base.

    Give `keep_rows` if the run's model has surplus tokens: a row that only one of the two has changes every score.
    """

    def with_base(base: str | None) -> ModelSource:
        plain: dict[str, object] = {"rank": 0, "alpha": None, "targets": "all", "train_modules": [], "base": base}
        changes = {"model_name_or_path": name, "from_scratch": False, "lora": config.lora.model_copy(update=plain)}
        return open_model(config.model_copy(update=changes), keep_rows=keep_rows)

    try:
        return with_base(config.lora.base if name == config.model_name_or_path else None)
    except UserError:
        if not config.lora.base:
            raise
        return with_base(config.lora.base)


def open_with_base(name: str, cache: Path, base: str | None = None) -> tuple[ModelFiles, ModelFiles | None]:
    """A model's files and None; or the files of an adapter's base, and the adapter's."""
    files = open_files(name, cache, or_adapter=True)
    if not is_adapter(files):
        return files, None
    base = base or base_of(files)
    try:
        return open_files(base, cache), files
    except UserError as error:
        raise UserError(
            f"{name} is an adapter whose base cannot be opened. {error} If the base has moved, set lora.base, or "
            "--base for export."
        ) from error


def checkpoints_in(name: str, cache: Path) -> dict[int, str]:
    """Where the complete checkpoints of a run's folder are, by rising step. A model has none."""
    files = _reach(name, cache)
    return (
        {}
        if CONFIG in files.names or is_adapter(files)
        else {step: files.describe(f"checkpoint-{step}") for step in _steps(files)}
    )


def open_files(name: str, cache: Path, or_adapter: bool = False) -> ModelFiles:
    files = _reach(name, cache)
    if is_adapter(files) and not or_adapter:
        raise UserError(f"{files.where} is an adapter, not a model. Merge it with `pipetune export` first.")
    manifest = files.path(MANIFEST).read_bytes() if MANIFEST in files.names else None
    if manifest is not None and is_ours(manifest):
        try:
            return VerifiedFiles(files, Manifest.parse(manifest, files.where))
        except Damaged as error:  # trying again would not help
            raise UserError(f"{error} Use another copy or checkpoint.") from error
    if _is_our_checkpoint(files):
        raise UserError(
            f"{files.where} is an incomplete checkpoint: its {MANIFEST}, which is written last, is "
            f"{'missing' if manifest is None else 'unreadable'}. Use another checkpoint."
        )
    if CONFIG not in files.names and not is_adapter(files):
        raise UserError(_explain_no_config(files))
    return files


def find_weights(files: ModelFiles, hint: str = "") -> Weights:
    # The config comes first: a model of another kind is refused for that, and before any download.
    config = parse_config(files.json(CONFIG), files.describe(CONFIG))
    if weights := hugging_face_weights(files):
        return weights
    if holds_layer_files(files):
        return deepspeed_weights(files, config)
    if not files.fully_listed:
        raise UserError(f"The hub cannot be reached, and its cache holds no weights of {files.where}.{hint}")
    if others := sorted(name for name in files.names if name.endswith((".safetensors", ".bin", ".pth", ".gguf"))):
        raise UserError(
            f"{files.where} has {some_of(others)}, but no model.safetensors, pytorch_model.bin or index of shards. "
            "Give a whole model, as save_pretrained writes it."
        )
    raise UserError(f"{files.where} has a config but no weights.{hint}")


class VerifiedFiles(ModelFiles):
    """Files with one of our manifests. Each is checked against it when it is first used."""

    def __init__(self, files: ModelFiles, manifest: Manifest) -> None:
        self.where, self.remote = files.where, files.remote
        self.present, self.names = files.names, files.names | manifest.files.keys()
        self.manifest = manifest
        self._files = files
        self._unchecked = set(manifest.files)
        # The weights stand without the optimiser's and the generators' states.
        needed = {name for name in manifest.files if not name.startswith(("optimizer/", "random/"))}
        if files.fully_listed and (missing := sorted(needed - files.names)):
            raise UserError(
                f"{self.where} lacks {some_of(missing)}, which its {MANIFEST} lists. A run on several hosts leaves a "
                "part on each: copy the parts into one folder, or give the s3:// address."
            )

    @property
    def origin(self) -> ModelFiles:
        return self._files

    def path(self, name: str) -> Path:
        path = self._files.path(name)
        if name in self._unchecked:
            try:
                self.manifest.verify(path.parents[name.count("/")], [name])
            except Damaged as error:
                raise UserError(f"{self.describe(name)} does not match its checksum. {self._remedy(path)}") from error
            self._unchecked.discard(name)
        return path

    def header(self, name: str) -> Header:
        return self._files.header(name)

    def _remedy(self, path: Path) -> str:
        if self.remote:
            return f"It was changed or damaged, there or in its copy {path}. Delete the copy to fetch it again."
        if self.manifest.kind == "checkpoint":
            return "It was changed or damaged. Use another checkpoint."
        return f"It was changed or damaged. If you changed it on purpose, delete {self.describe(MANIFEST)}."


def _reach(name: str, cache: Path) -> ModelFiles:
    if name.startswith("s3://"):
        return S3Files(name, cache / "s3")
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        return LocalFiles(folder)
    if os.path.exists(folder):
        raise UserError(f"{name} is a file. Give the folder that holds the model's {CONFIG}.")
    if "://" in name:
        raise UserError(f"{name} cannot be opened. Give a folder, an s3:// address or a hub id such as owner/model.")
    if not is_hub_id(name):
        raise UserError(f"There is no folder {name}. Give a model's folder, s3:// address or hub id.")
    return HubFiles(name, cache / "hub")


def _is_our_checkpoint(files: ModelFiles) -> bool:
    """transformers' Trainer calls its folders checkpoint-N too, and those are models like any other."""
    if any(name.startswith(("optimizer/model-", "optimizer/adapter-", "random/rank-")) for name in files.names):
        return True
    name = files.folder.resolve().name if isinstance(files, LocalFiles) else posixpath.basename(files.where.rstrip("/"))
    if not CHECKPOINT.fullmatch(name) or "trainer_state.json" in files.names:
        return False
    if "state.json" in files.names:
        return True
    if CONFIG not in files.names or INDEX not in files.names:
        return any(name.startswith(("model-", "adapter-")) for name in files.names)
    config = parse_config(files.json(CONFIG), files.describe(CONFIG))
    count = config.num_hidden_layers + 2
    ours = {name: naming.layer_file(n, count) for n in range(count) for name in naming.layer_shapes(config, n)}
    return files.json(INDEX).get("weight_map") == ours


def _steps(files: ModelFiles) -> list[int]:
    saved = {posixpath.dirname(name) for name in files.names if posixpath.basename(name) == MANIFEST}
    return sorted(int(match[1]) for name in saved if (match := CHECKPOINT.fullmatch(name)))


def _explain_no_config(files: ModelFiles) -> str:
    choices = ["final"] * (f"final/{MANIFEST}" in files.names) + [f"checkpoint-{step}" for step in _steps(files)[::-1]]
    if choices:
        return (
            f"{files.where} is a run's folder, not a model. It holds {some_of(choices, 12)}. "
            f"Give one of them, such as {files.describe(choices[0])}."
        )
    if "training_config.yaml" in files.names:
        return f"{files.where} is a run's folder, not a model, and holds no complete checkpoint."
    if ADAPTER_CONFIG in files.names:
        return f"{files.where} has an adapter's config beside a model's weights, and no {CONFIG}. Part the two."
    if holds_layer_files(files):
        return (
            f"{files.where} has DeepSpeed layer files but no {CONFIG}. Give the folder that holds `latest`, "
            f"with the original model's {CONFIG} and tokenizer files in it."
        )
    if not files.names:
        return f"{files.where} is empty. Give a model's folder, s3:// address or hub id."
    if inner := sorted(posixpath.dirname(name) for name in files.names if posixpath.basename(name) == CONFIG):
        return f"{files.where} has no {CONFIG}, but these folders in it do: {some_of(inner)}. Give one of them."
    return f"{files.where} has no {CONFIG}. Give a model in the Hugging Face layout."
