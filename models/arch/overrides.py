"""Laying the user's `model_overrides` over a model's config."""

import difflib
from collections.abc import Mapping
from typing import Any

from pipetune.general_util.errors import UserError

from .families import has_rope_by_layer_type, rope_of
from .hf_config import is_wrapper, parse_config, text_settings, with_text_settings
from .rope_spelling import ORIGINAL_LENGTH, OWN_KEYS

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_NOT_OVERRIDDEN = {
    "model_type": "it is another model",
    "vocab_size": "extended_vocab adds tokens",
    "eos_token_id": "eos_token sets it",
    "dtype": "precision sets the run's, and `pipetune export --dtype` the result's",
}


def with_overrides(settings: dict[str, Any], overrides: Mapping[str, Any], where: str) -> dict[str, Any]:
    """RoPE may be given in either version of transformers' spelling, whichever the config has.

    A RoPE type replaces the scaling and keeps the base. Where RoPE depends on the layer's type, it is that of full
    attention, unless the types are named.
    """
    if not overrides:
        return settings
    config = parse_config(settings, where)
    if is_wrapper(settings):
        return with_text_settings(settings, _overridden(text_settings(settings), overrides, config))
    return _overridden(settings, overrides, config)


def _overridden(settings: dict[str, Any], overrides: Mapping[str, Any], config: Any) -> dict[str, Any]:
    known = [key for key in {*config.to_dict(), *settings, *_ROPE_KEYS} if not key.startswith("_")]
    for key in overrides:
        if key in _NOT_OVERRIDDEN:
            raise UserError(f"model_overrides cannot set {key}: {_NOT_OVERRIDDEN[key]}.")
        if key not in known:
            advice = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(str(key), known, 1))
            raise UserError(f"model_overrides has {key}, which a {config.model_type} config does not.{advice}")
    changed = settings | {key: value for key, value in overrides.items() if key not in _ROPE_KEYS}
    if not overrides.keys() & set(_ROPE_KEYS):
        return changed
    if not rope_of(config):
        raise UserError(f"model_overrides sets RoPE, which a {config.model_type} model does not have.")
    by_type = has_rope_by_layer_type(config)
    ropes = dict(config.rope_parameters) if by_type else {"full_attention": config.rope_parameters}
    for key in (key for key in _ROPE_KEYS if key in overrides):
        given = {key: overrides[key]} if key == "rope_theta" else overrides[key] or {"rope_type": "default"}
        if not isinstance(given, dict):
            raise UserError(f"model_overrides.{key} must be a mapping, such as {{rope_type:yarn,factor:4}}.")
        named = given if by_type and given.keys() <= ropes.keys() else {"full_attention": given}
        ropes |= {kind: _changed(ropes[kind], own, config.max_position_embeddings) for kind, own in named.items()}
    older = (*_ROPE_KEYS, "rope_local_base_freq")
    kept = {key: value for key, value in changed.items() if key not in older}
    return kept | {"rope_parameters": ropes if by_type else ropes["full_attention"]}


def _changed(rope: dict[str, Any], given: dict[str, Any], trained_length: int) -> dict[str, Any]:
    given = {"rope_type" if key == "type" else key: value for key, value in given.items()}
    given |= {key: float(given[key]) for key in ("factor", "rope_theta") if type(given.get(key)) is int}
    if "rope_type" not in given:
        return rope | given
    kept = {key: rope[key] for key in OWN_KEYS if key in rope}
    if given["rope_type"] in ("yarn", "llama3", "longrope"):  # transformers would take the overridden length.
        kept[ORIGINAL_LENGTH] = rope.get(ORIGINAL_LENGTH) or trained_length
    return kept | given
