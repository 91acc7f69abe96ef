"""Read a conversation: a list of messages that each have a role and a content, or ShareGPT's from and value."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from layertap_engine.config.choices import find_name
from layertap_engine.corpus.record import TOO_LARGE, Fault, Record, Turn, check_value, is_too_large
from layertap_engine.system.errors import InputError, log
from .columns import TEXT_NAMES, Columns

BETWEEN_MESSAGES = "\n\n"
"""This separates the messages in a record's text. The model never reads it."""

_USUAL_NAMES = ("messages", "conversations", "conversation")
_SPELLINGS = (("role", "content"), ("from", "value"))
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "assistant"], "assistant"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
_TOOL_FIELDS = ("tool_calls", "function_call")
_NOT_FED = ("system", "system_prompt", "documents", "chat_template_kwargs")
"""Other programs give these fields of a record to the chat template."""
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_NO_TOOLS = "layertap does not follow tools. Write them into a message's text, or give --on-error skip."


def is_conversation(value: object) -> bool:
    """Return whether a value is a list that begins with a message, or such a list that was written into a cell."""
    if isinstance(value, str):
        return bool(_WRITTEN_OUT.match(value))
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and _is_message(first)


def _is_message(fields: Mapping[str, Any]) -> bool:
    return any(isinstance(fields.get(role), str) and content in fields for role, content in _SPELLINGS)


def find_messages(samples: Sequence[Mapping[str, Any]], source: str, columns: Columns) -> str | None:
    """Return the field that holds the conversations in these first rows, or None if a text is to be read."""
    names = list(dict.fromkeys(name for sample in samples for name in sample))
    found = [name for name in names if _are_conversations([sample[name] for sample in samples if sample.get(name)])]
    text = next(filter(None, (find_name(name, names) for name in TEXT_NAMES)), None)
    if not (found or text or columns.text) and _is_message(samples[0]):
        raise InputError(
            f'{source} has one message in each record. Give each conversation as {{"messages": [{_EXAMPLE}, ...]}}, '
            "or read the messages as separate texts with --text-column."
        )
    if not found:
        return None
    usual = next(filter(None, (find_name(name, found) for name in _USUAL_NAMES)), None)
    if columns.text:
        chosen = find_name(columns.text, found)
    elif text and text not in found:
        log.warning('%s: reading "%s". For its conversations, add --text-column %s.', source, text, usual or found[0])
        return None
    elif not usual and len(found) > 1:
        raise InputError(f"{source} has conversations in {' and '.join(found[:5])}. Choose one with --text-column.")
    else:
        chosen = usual or found[0]
    if chosen and columns.pair:
        raise InputError(f"{source} has conversations, and those cannot be paired. Leave out --pair-column.")
    for name in _NOT_FED if chosen else ():
        if any(sample.get(name) for sample in samples):
            log.warning('%s: "%s" is kept as a column, and is not fed. Only the messages are.', source, name)
    return chosen


def _are_conversations(values: list[object]) -> bool:
    """Return whether at least half of a field's values are conversations. A text may begin like one by chance."""
    return 2 * sum(map(is_conversation, values)) >= max(1, len(values))


def conversation_in(row: Mapping[str, Any], field: str, line: int) -> Record:
    """Return the record of a row that has its messages in `field`, or raise its `Fault`."""
    if (key := find_name(field, row)) is None:
        raise Fault(line, f'has no field "{field}". Add it, or choose another with --text-column.')
    if row.get("tools") not in (None, "", "[]", []):
        raise Fault(line, f'has "tools", and {_NO_TOOLS}')
    record = conversation(row[key], line)
    record.columns = {name: value for name, value in row.items() if name != key}
    return record


def conversation(messages: Any, line: int) -> Record:
    """Return the record of a list of messages, or raise its `Fault`."""
    if isinstance(messages, str) and is_conversation(messages):
        messages = _parse(messages, line)
    if not (isinstance(messages, list) and messages):
        shown = f"{messages!r:.60} in place of messages" if messages else "no messages"
        raise Fault(line, f"has {shown}. Give a list of objects such as {_EXAMPLE}.")
    turns, contents, start = [], [], 0
    for number, message in enumerate(messages):
        try:
            role, content, others = _read_message(message)
        except ValueError as error:
            raise Fault(line, f"has, in turn {number}, {error}") from None
        turns.append(Turn(number, role, start, start + len(content), others))
        contents.append(content)
        start += len(content) + len(BETWEEN_MESSAGES)
    text = BETWEEN_MESSAGES.join(contents)
    if is_too_large(text):
        raise Fault(line, TOO_LARGE)
    return Record(text, line, turns=turns)


def _parse(cell: str, line: int) -> Any:
    """Parse the messages that JSON or Python wrote into a cell."""
    for parse in (json.loads, ast.literal_eval):
        try:
            messages = parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if fault := check_value(messages, line):
            raise fault
        return messages
    raise Fault(line, f"has {cell!r:.60}, which is not a whole list. Write it as JSON, or save the table as Parquet.")


def _read_message(message: Any) -> tuple[str, str, dict[str, Any]]:
    """Return a message's role, text and other fields. A bad one raises a `ValueError` with the rest of the message."""
    fields = dict(message) if isinstance(message, dict) else {}
    role_key, content_key = _SPELLINGS[fields.get("role") is None]
    role, content = fields.pop(role_key, None), fields.pop(content_key, None)
    if not (role and isinstance(role, str)):
        raise ValueError(f"{message!r:.60}, which has no role. Write each message as {_EXAMPLE}.")
    tool_calls = [fields.pop(name, None) for name in _TOOL_FIELDS]  # a template may take an empty list for a call
    if role in _TOOL_ROLES or any(tool_calls):
        raise ValueError(f"a tool's call or result, and {_NO_TOOLS}")
    if role_key == "from":
        if role.lower() not in _SHAREGPT_ROLES:
            raise ValueError(f"a message from {role!r:.30}. Write system, human or gpt, or use role and content.")
        role = _SHAREGPT_ROLES[role.lower()]
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    if not isinstance(content, str):
        shown = "nothing" if content is None else f"{content!r:.60}"
        raise ValueError(f'{shown} as its "{content_key}". Give a string, which may be empty.')
    return role, content, fields


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text"):
        part = part.get("text")
    if not isinstance(part, str):
        kind = part.get("type") if isinstance(part, dict) else None
        shown = f"a part of the type {kind!r:.30}" if kind else f"the part {part!r:.60}"
        raise ValueError(f'{shown}. Only text is read, as in {{"type": "text", "text": "Hello"}}.')
    return part
