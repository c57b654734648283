"""The trial by which a model proves that it trains exactly, before any of its weights is fetched.

A small random model is built from the user's own config. Widths, the vocabulary and the number of experts shrink, and
windows, chunks and caps shrink so that they matter. A listed type ends once it has had each of its kinds of block.
transformers runs it on one example at a time. Our layers read it from the files that transformers would write, and run
the examples packed. Each layer's output, the logits and all gradients must agree, and so must the outputs for a token
that is generated from the cache.

Our layers run transformers' blocks here. `trial.py` holds the fused block against those, on the run's own device.
"""

import functools
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError, one_line
from pipetune.models.arch.families import final_cap
from pipetune.models.arch.hf_config import (
    fixed_rope_length,
    is_listed,
    model_class_name,
    of_block,
    parse_config,
    parse_whole,
    text_settings,
    with_text_settings,
    without_quantization,
)
from pipetune.models.arch.outline import outline_of, parts_of
from pipetune.models.arch.param_names import CONFIG
from pipetune.models.arch.stored_names import stored_names, text_model
from pipetune.models.attention.kv_cache import KeyValueCache, TokenSpan
from pipetune.models.io.files import LocalFiles
from pipetune.models.io.weights import hugging_face_weights
from pipetune.models.source import ModelSource

from .block import kind_of_block
from .builder import ModelLayers

LENGTHS = (19, 2, 11)
WIDEST_HEAD = 1024  # twice any real model's
CAP = 1.5  # on scores and logits of about 1, where a real cap of 50 would change less than the tolerance
UNUSED_TOKEN = 1  # for those that stand for an image or a sound
SPECIAL_TOKENS = {"pad_token_id": 2, "bos_token_id": 3, "eos_token_id": 4}  # the examples have these
VOCABULARY, HEADS, INNER, EXPERTS, WINDOW, POSITIONS = 96, 2, 32, 8, 4, 8
TOLERANCE = 1e-3  # Rounding in fp32 stays far below it, and a missing operation far above.
DRAWS = 3  # Rounding can tip a router's choice in one draw. A real difference shows in all.
FAINT = 1e-3  # of the largest gradient's norm; a gradient that should be zero is only rounding
CPU = torch.device("cpu")


def prove(settings: dict[str, Any], where: str) -> None:
    """Refuses a model unless a small one like it trains exactly. `settings` are config.json's."""
    outline_of(parse_config(settings, where))
    if is_listed(settings):
        fault = f"settings with which pipetune cannot train a {settings['model_type']} model exactly"
    else:
        fault = f"the type {settings['model_type']}, which pipetune does not list and cannot train exactly"
        _ = stored_names(settings, where).usual
    if difference := _difference(json.dumps(settings)):
        raise UserError(f"{where} has {fault}. In a small random model with its settings, {difference}")


def small_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A config with the same blocks and arithmetic. A head keeps its size, on which RoPE's settings depend."""
    config = parse_config(settings, CONFIG)
    block = of_block(config, 0)
    heads = block.num_attention_heads
    size = min(getattr(block, "head_dim", None) or config.hidden_size // heads, WIDEST_HEAD)
    small = {
        "vocab_size": VOCABULARY,
        "hidden_size": HEADS * size,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS if getattr(block, "num_key_value_heads", None) in (None, heads) else 1,
    }
    # Not `config`, which has our own reading of the settings in it, and that is on trial too.
    own = parse_whole(settings, CONFIG).get_text_config().to_dict()
    if is_listed(settings):
        own = with_depth(own, _depth_with_every_kind(config))
    changed = {config.attribute_map.get(key, key): value for key, value in small.items()}
    changed = {key: value for key, value in changed.items() if key in own}
    changed |= {key: _shrunk(key, value) for key, value in own.items() if key not in changed}
    text = own | changed | {"model_type": text_settings(settings)["model_type"], "dtype": "float32"}
    return with_text_settings(without_quantization(settings) | {"dtype": "float32"}, without_quantization(text))


def with_depth(text: dict[str, Any], depth: int) -> dict[str, Any]:
    """A text model's settings, for only its first blocks."""
    blocks = text["num_hidden_layers"]
    cut: dict[str, Any] = {
        key: value[:depth] for key, value in text.items() if isinstance(value, list) and len(value) == blocks
    }
    if by_block := text.get("per_layer_config"):
        cut["per_layer_config"] = {block: own for block, own in by_block.items() if int(block) < depth}
    return text | cut | {"num_hidden_layers": depth}


def _depth_with_every_kind(config: Any) -> int:
    firsts: dict[Any, int] = {}
    stated = dict(enumerate(getattr(config, "layer_types", None) or ()))  # in case that the outline misreads them
    for index, block in enumerate(outline_of(config).blocks):
        firsts.setdefault((kind_of_block(config, index, block), stated.get(index)), index)
    return max(firsts.values()) + 1


def _shrunk(key: str, value: Any) -> Any:
    if key.endswith("_token_id"):
        return None if value is None else SPECIAL_TOKENS.get(key, UNUSED_TOKEN)
    if re.search("soft_?cap|clip_qkv|swiglu_limit", key) and type(value) in (int, float):
        return min(float(value), CAP)
    if isinstance(value, list) and "intermediate" in key:
        return [_shrunk(key, item) for item in value]
    if key == "per_layer_config" and value:
        return {
            block: {name: 1 if "key_value_heads" in name else _shrunk(name, each) for name, each in own.items()}
            for block, own in value.items()
        }
    if type(value) is not int or value < 1:
        return value
    limits = {
        "intermediate|ffn_(hidden|dim)|lora_rank|^d_ff|^linear_.*head_dim": INNER,
        "(^|_)(num|n)_(local_|routed_)?experts$": EXPERTS,
        "experts_per_tok|top_?k$|top_k_experts|^moe_k$|^n_group$|^linear_num_.*heads": 2,
        "topk_group": 1,
        "head_dim$": WIDEST_HEAD,
        "^max_window_layers": value,
        "window|attention_chunk": WINDOW,
        "floor_scale": POSITIONS,
    }
    return min(value, next((limit for pattern, limit in limits.items() if re.search(pattern, key)), value))


@functools.lru_cache(maxsize=8)
def _difference(settings: str) -> str | None:
    with _undisturbed():
        for seed in range(DRAWS):
            torch.default_generator.manual_seed(seed)
            try:
                difference = _compare(small_settings(json.loads(settings)))
            except UserError as error:
                return f"this came up: {error}"
            except Exception as error:  # Code that was never run in this way raises anything.
                return f"the trial itself failed, with {type(error).__name__}: {one_line(error)}"
            if not difference:
                return None
    return difference


@contextmanager
def _undisturbed() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _compare(settings: dict[str, Any]) -> str | None:
    names, model = stored_names(settings, CONFIG), random_model(settings)
    examples = _examples(fixed_rope_length(parse_config(settings, CONFIG)))
    first = len(examples[0])
    try:
        expected = _run_plainly(model, examples)
    except Exception as error:  # Settings that nothing has checked raise anything.
        return f"transformers itself fails, with {type(error).__name__}: {one_line(error)}"
    direction = torch.randn_like(expected[-1])
    expected[-1].backward(direction)

    with tempfile.TemporaryDirectory(prefix="pipetune-proof-") as folder:
        save_text_model(model, settings, Path(folder))
        files = LocalFiles(Path(folder))
        files.where = "the model"
        source = ModelSource(files, hugging_face_weights(files))
        layers = ModelLayers(source, config_from(activation_checkpointing=False, fused_blocks=False))
        run = functools.partial(_run_layers, [spec.build().eval() for spec in layers.specs], final_cap(source.config))

    found = run(torch.cat(examples), torch.cat([torch.arange(len(ids)) for ids in examples]), expected)
    if difference := _first_difference(found, expected, slice(first)):
        return f"{difference}: its mask, or its work outside the blocks, is not what pipetune does."
    if difference := _first_difference(found, expected, slice(None)):
        return f"{difference} once examples are packed: it mixes tokens outside attention."
    found[-1].backward(direction)
    theirs = {name: model.get_parameter(names.in_class(name)).grad for name in layers.parameters}
    floor = FAINT * max(float(gradient.norm()) for gradient in theirs.values() if gradient is not None)
    for name, parameter in layers.parameters.items():
        pair = (torch.zeros_like(parameter) if each is None else each for each in (parameter.grad, theirs[name]))
        if off := _off(*pair, floor=floor):
            return f"the gradient of {name} is {off} off transformers'."

    cache, last = KeyValueCache(), first - 1
    for start, end in ((0, last), (last, last + 1)):
        wanted = [each[start:end] for each in expected]
        with torch.no_grad(), cache.serving([TokenSpan(0, start, end)], CPU):
            found = run(examples[0][start:end], torch.arange(start, end), wanted)
    difference = _first_difference(found, wanted, slice(None))
    return difference and f"{difference} for a generated token."


def _examples(longest: int | None) -> list[Tensor]:
    """Beyond `longest` tokens RoPE would depend on the neighbours, and no run has such examples."""
    special = torch.tensor(list(SPECIAL_TOKENS.values()))
    examples = [torch.randint(int(special.max()) + 1, VOCABULARY, (length,)) for length in LENGTHS]
    examples[0][1 : 1 + len(special)] = special
    return [ids[:longest] for ids in examples]


def _run_plainly(model: Any, examples: list[Tensor]) -> list[Tensor]:
    """The input of each block and of the final norm, and then the logits, each for all tokens."""
    text = text_model(model)
    seen: list[dict[nn.Module, Tensor]] = []
    parts = {role: text.get_submodule(name) for role, name in parts_of(text).items()}

    def note(module: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> None:
        seen[-1][module] = (arguments[0] if arguments else keywords["hidden_states"])[0].detach().clone()

    watched = [*parts["layers"], parts["norm"]]
    for module in watched:
        module.register_forward_pre_hook(note, with_kwargs=True)
    for ids in examples:
        seen.append({})
        seen[-1][model] = model(input_ids=ids.unsqueeze(0), use_cache=False).logits[0]
    return [torch.cat([each[module] for each in seen]) for module in (*watched, model)]


def _run_layers(
    layers: list[nn.Module], cap: float | None, ids: Tensor, positions: Tensor, expected: list[Tensor]
) -> list[Tensor]:
    """The same from our layers. Each goes on from transformers' values, as a deep random model magnifies rounding."""
    found, hidden = [], ids
    for layer, exact in zip(layers[:-1], expected[:-1], strict=True):
        found.append(layer((hidden, positions))[0])
        hidden = exact + (found[-1] - found[-1].detach())
    hidden, weight = layers[-1]((hidden, positions))
    return [*found, cap * torch.tanh(hidden @ weight.T / cap) if cap else hidden @ weight.T]


def _first_difference(found: list[Tensor], expected: list[Tensor], tokens: slice) -> str | None:
    places = ["the embedding", *(f"block {index}" for index in range(len(found) - 2)), "the head"]
    for place, own, other in zip(places, found, expected, strict=True):
        if off := _off(own[tokens], other[tokens]):
            return f"the output of {place} is {off} off transformers'"
    return None


def _off(found: Tensor, expected: Tensor, *, floor: float = 0.0) -> str | None:
    error = float((found - expected).detach().norm() / max(floor, expected.detach().norm()))
    return None if error <= TOLERANCE else f"{error:.1%}"


def random_model(settings: dict[str, Any]) -> Any:
    """Only its text model and its head have values. Dropout stays on outside the blocks, where ours has none."""
    config, names = parse_whole(settings, CONFIG), stored_names(settings, CONFIG)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    with torch.device("meta"):
        model = getattr(transformers, model_class_name(settings) or "")._from_config(config, **options)
    empty = text_model(model)
    text = type(empty)._from_config(empty.config, **options)
    model.set_submodule(next(path for path, module in model.named_modules() if module is empty), text)
    model.get_output_embeddings().to_empty(device=CPU)
    model.tie_weights()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if names.ours(name) and tensor.is_floating_point():  # Ones and zeros would hide a missing operation.
                noise = torch.randn_like(tensor)
                tensor.copy_(
                    noise * config.get_text_config().hidden_size ** -0.5 if tensor.dim() > 1 else tensor + 0.1 * noise
                )
    model.train()
    text.get_submodule(parts_of(text)["layers"]).eval()
    return model


def save_text_model(model: Any, settings: dict[str, Any], folder: Path) -> None:
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}
    stored = transformers.core_model_loading.revert_weight_conversion(model, tensors)
    save_file(
        {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in stored.items()},
        folder / "model.safetensors",
    )
    tied = {"tie_word_embeddings": bool(parse_config(settings, CONFIG).tie_word_embeddings)}
    (folder / CONFIG).write_text(json.dumps(settings | tied))
