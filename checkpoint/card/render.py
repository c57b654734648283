"""The card's text, from a run's state.json and metrics.jsonl."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import ModelCard, ModelCardData

from pipetune.general_util.text import counted
from pipetune.general_util.tracking.metrics_file import Row, parse_row

from .public import hub_data, hub_model, public_settings

Form = Literal["model", "adapter", "merged"]
"""Whole weights, a LoRA adapter, or whole weights into which one was merged."""

TAG = "pipetune"
_LOADING = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(FOLDER_OR_REPO)
tokenizer = AutoTokenizer.from_pretrained(FOLDER_OR_REPO)
```"""
# `as_merged` looks for the adapter's text in stored cards, so that text must not change.
USAGE: dict[Form, str] = {
    "model": _LOADING,
    "merged": f"The LoRA adapter is merged into these weights.\n\n{_LOADING}",
    "adapter": """This is a LoRA adapter, which needs its base model.

```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained(FOLDER_OR_REPO)
```""",
}
# The classes for causal language models drop a wrapper's other parts, or do not know its type.
WRAPPER_USAGE: dict[Form, str] = {
    **{form: text.replace("AutoModelForCausalLM", "AutoModelForImageTextToText") for form, text in USAGE.items()},
    "adapter": """This is a LoRA adapter, which needs its base model.

```python
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText

base = PeftConfig.from_pretrained(FOLDER_OR_REPO).base_model_name_or_path
model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), FOLDER_OR_REPO)
```""",
}
_EVAL_KEY = re.compile(r"eval_[\w-]+")


def card_of_run(state: dict[str, Any], metrics: Path | None, form: Form) -> bytes:
    """The card of the weights after `state["step"]`. `metrics` is the metrics.jsonl of the run that led to them."""
    recorded, architecture = state.get("settings", {}), state["model"]["architecture"]
    from_scratch = recorded.get("from_scratch") == "true"
    base = None if from_scratch else hub_model(state["model"])
    start = "random weights" if from_scratch else _link(base) if base else "a model in private storage"
    shape = f"{architecture['model_type']}, {counted(architecture['num_hidden_layers'], 'block')}"
    datasets = [name for name, _ in hub_data(recorded.get("train_file", "null"))[0]]
    sections = {
        "Use": (WRAPPER_USAGE if state["model"].get("is_wrapper") else USAGE)[form],
        "Data": _data(state),
        "Settings": _table(["Setting", "Value"], ([f"`{key}`", text] for key, text in public_settings(state).items())),
        "Results": _results(state, metrics),
    }
    summary = f"Trained with pipetune for {counted(state['step'], 'step')}, starting from {start} ({shape})."
    title = f"A fine-tune of {base.partition('@')[0]}" if base else f"A {architecture['model_type']} model"
    return _card(title, summary, sections, form, base, list(dict.fromkeys(datasets)))


def card_without_run(source: str | None, form: Form, is_wrapper: bool = False) -> bytes:
    """The card of weights whose training is not on record. `source` is a hub id: theirs, or an adapter's base's."""
    origin = _link(source) if source else "a model in private storage"
    what = f"A copy of {origin}" if form == "model" else f"A LoRA fine-tune of {origin}"
    summary = f"{what}, exported with pipetune. Its data, settings and results were not recorded with it."
    usage = (WRAPPER_USAGE if is_wrapper else USAGE)[form]
    return _card("An exported model", summary, {"Use": usage}, form, None if form == "model" else source, [])


def is_ours(text: str) -> bool:
    """Whether the metadata has our tag. The text is not parsed, since it may be anyone's."""
    header = re.match(r"---\r?\n(.*?)\n---", text, re.DOTALL)
    return bool(header and re.search(rf"^\s*- {TAG}\s*$", header[1], re.MULTILINE))


def as_merged(text: str) -> str:
    """An adapter's card as that of the merged model. What the user has added to it stays."""
    for usage in (USAGE, WRAPPER_USAGE):
        text = text.replace(usage["adapter"], usage["merged"])
    text = text.replace("\nlibrary_name: peft\n", "\nlibrary_name: transformers\n", 1)
    return text.replace("\nbase_model_relation: adapter\n", "\nbase_model_relation: finetune\n", 1)


def _card(
    title: str, summary: str, sections: dict[str, str], form: Form, base: str | None, datasets: list[str]
) -> bytes:
    metadata = ModelCardData(
        base_model=base and base.partition("@")[0],
        base_model_relation=base and ("adapter" if form == "adapter" else "finetune"),
        datasets=datasets or None,
        library_name="peft" if form == "adapter" else "transformers",
        pipeline_tag="text-generation",
        tags=[TAG, *([] if form == "model" else ["lora"])],
    )
    body = "\n\n".join([f"# {title}", summary, *(f"## {name}\n\n{text}" for name, text in sections.items())])
    return ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{body}\n").content.encode()


def _link(name: str, prefix: str = "") -> str:
    return f"[{name}](https://huggingface.co/{prefix}{re.split('[@:]', name)[0]})"


def _data(state: dict[str, Any]) -> str:
    recorded, data = state.get("settings", {}), state["data"]

    def sources(key: str) -> str:
        named, has_others = hub_data(recorded.get(key, "null"))
        others = ["private data"] if has_others or not named else []
        return ", ".join([*(_link(address, "datasets/") for _, address in named), *others])

    size = f"{counted(data['examples'], 'example')} in {counted(data['rows'], 'row')}"
    lines = [f"- Training: {size}, from {sources('train_file')}."]
    if recorded.get("eval_file", "null") != "null":
        lines.append(f"- Evaluation: {sources('eval_file')}.")
    elif fraction := float(recorded.get("eval_fraction", 0)):
        lines.append(f"- Evaluation: a further {100 * fraction:g}% of the same data, held out.")
    if recorded.get("on_data_change") == "continue":
        lines.append("- Earlier steps may have had other data.")
    return "\n".join(lines)


def _results(state: dict[str, Any], metrics: Path | None) -> str:
    """The last training loss and the last evaluation up to this step. A checkpoint itself knows only its best one."""
    trained: Row = {}
    evaluated: Row = {}
    if best := state.get("best"):
        evaluated = {"step": best["step"], "eval_loss": best["eval_loss"], **best.get("figures", {})}
    for row in _rows(metrics):
        if row["step"] <= state["step"] and "loss" in row:
            trained = row
        if evaluated.get("step", 0) <= row["step"] <= state["step"] and "eval_loss" in row:
            evaluated = row
    found = [("training loss", trained.get("loss"), trained)]
    found += [(f"`{key}`", value, evaluated) for key, value in evaluated.items() if _EVAL_KEY.fullmatch(key)]
    rows = [
        [name, f"{value:.5g}", f"{row['step']:,}"]
        for name, value, row in found
        if isinstance(value, int | float) and math.isfinite(value)
    ]
    return _table(["Metric", "Value", "Step"], rows) if rows else "No metrics were found with these weights."


def _rows(metrics: Path | None) -> Iterator[Row]:
    if metrics:
        with metrics.open("rb") as file:
            yield from filter(None, map(parse_row, file))


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
