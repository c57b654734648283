"""From the turns of an OpenAI or ShareGPT conversation to the messages that chat templates take."""

import json
from typing import Any, NamedTuple

from .calls import with_decoded_arguments
from .fields import Fields, as_objects, as_text, from_cell, from_json
from .sources import BadRow

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
TOOL_ROLES = ("tool", "function", "ipython")
CALL_ROLES = ("function_call", "tool_call")  # the turn's text is the call, in JSON
OTHER_SPELLINGS = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # type -> its field
CALL = '{"name": "add", "arguments": {"x": 1}}'


class Turn(NamedTuple):
    message: Message
    takes_loss: bool = False
    muted: bool = False  # it has the weight 0
    older_call: bool = False  # it had OpenAI's `function_call`, which came before `tool_calls`


def plain_turn(role: str, content: str) -> Turn:
    return Turn({"role": role, "content": content}, role == "assistant")


def read_turns(messages: Any, name: str) -> list[Turn]:
    objects = as_objects(messages, name, '{"role": "user", "content": "Hello"}')
    turns = [_turn(Fields(message), f"{name}[{index}]") for index, message in enumerate(objects)]
    if any(turn.older_call for turn in turns):
        for turn in turns:
            if turn.message["role"] == "function":
                turn.message["role"] = "tool"
    return turns


def as_function(description: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call in the wrapping that templates expect."""
    return description if "function" in description else {"type": "function", "function": description}


def _turn(fields: Fields, name: str) -> Turn:
    given_role, content = fields.take_first("role", "from"), fields.take_first("content", "value")
    calls, weight = fields.take("tool_calls"), fields.take("weight")
    spelling = str(given_role).strip().lower().replace("-", "_")
    role = OTHER_SPELLINGS.get(spelling, spelling)
    older_call = not content and not calls and fields.filled("function_call")
    if older_call or (spelling in CALL_ROLES and content and not calls):
        calls = from_json(fields.take("function_call") if older_call else content, f"{name}: the call")
        calls = [as_function(call) for call in as_objects(calls if isinstance(calls, list) else [calls], name, CALL)]
        content = None
    if content is None and not calls:
        content = fields.take_first("text", "refusal")
    if given_role is None or (content is None and not calls):
        raise BadRow(f"{name} needs a role and a content; its fields are {fields.describe()}.")
    if role not in ROLES:
        raise BadRow(f"{name} has the role {given_role!r}. Use one of: {', '.join(ROLES)}, or ShareGPT's human, gpt.")
    if weight in ("0", "1"):  # where every value is stored as text
        weight = int(weight)
    if weight not in (None, 0, 1):
        raise BadRow(f"{name} has the weight {weight!r}. Use 0 or 1.")
    message = {"role": role, "content": _content(content, role, f"{name}.content"), **fields.unused}
    if calls and (calls := as_objects(from_cell(calls, f"{name}.tool_calls"), f"{name}.tool_calls", CALL)):
        message["tool_calls"] = [with_decoded_arguments(call, name) for call in calls]
    return Turn(message, role == "assistant" and weight != 0, role == "assistant" and weight == 0, older_call)


def _content(content: Any, role: str, name: str) -> str:
    if not isinstance(content, list | dict):
        return "" if content is None else as_text(content, name)
    texts = [_text_of_part(part) for part in (content if isinstance(content, list) else [content])]
    if None not in texts:
        return "".join(as_text(text, name) for text in texts)
    if role in TOOL_ROLES:  # a tool's result, as data
        return json.dumps(content, ensure_ascii=False)
    raise BadRow(f'{name} may hold only parts such as {{"type": "text", "text": "Hello"}}.')


def _text_of_part(part: Any) -> Any:
    field = TEXT_PARTS.get(str(part.get("type"))) if isinstance(part, dict) else None
    return part.get(field) if field else None
