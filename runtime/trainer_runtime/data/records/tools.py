"""Tool definitions and calls, in the form that chat templates expect: OpenAI's, with parsed arguments."""

from typing import Any

from trainer_runtime.data.formats.json_records import parse_embedded
from trainer_runtime.data.problems import BadRecord, wrong_type
from trainer_runtime.data.records.fields import fields_of, list_of, take
from trainer_runtime.data.records.unused import is_bookkeeping
from trainer_runtime.system.terminal_text import quoted

_SCHEMA_KEYS = {"input_schema": "parameters"}
_MAY_BE_NULL = ("default", "const")


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for item in list_of(value, "'tools'"):
        tool = parse_embedded(item, "a tool")
        if not isinstance(tool, dict):
            raise wrong_type("a tool", item, "an object")
        declarations = tool.get("functionDeclarations") or tool.get("function_declarations")
        tools += read_tools(declarations) if declarations else [_read_tool(tool)]
    return tools


def _read_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """One tool's definition. Its keys keep their order, since templates print them."""
    tool = _without_nulls(tool)
    if "function" not in tool:
        if tool.get("type", "function") != "function":
            return tool  # one that the model has built in
        # A server gives the template the wrapped form, so that is the one to train on.
        bare = {_SCHEMA_KEYS.get(key, key): value for key, value in tool.items() if key != "type"}
        tool = {"type": "function", "function": bare}
    function = tool["function"] = parse_embedded(tool["function"], "a tool's 'function'")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("a tool has no name", "Give each tool a 'name', a 'description' and 'parameters'.")
    if "parameters" in function:
        function["parameters"] = parse_embedded(function["parameters"], "a tool's 'parameters'") or {}
    return tool


def _without_nulls(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return type(schema)(
        (key, value if key in _MAY_BE_NULL else _without_nulls(value))
        for key, value in schema.items()
        if value is not None or key in _MAY_BE_NULL
    )


def read_call(item: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The call, and those of the item's fields that it does not hold."""
    call = fields_of(item, "a tool call")
    function = fields_of(call.pop("function"), "a tool call's 'function'") if "function" in call else call
    name = function.get("name")
    if not name or not isinstance(name, str):
        raise BadRecord("a tool call has no name", "Give each call a 'name' and 'arguments'.")
    arguments = take(function, "arguments", "args", "input", "parameters")
    for _ in range(2):  # some exporters encode what was already a JSON string
        arguments = parse_embedded(arguments, "a tool call's 'arguments'")
    strays = [key for key, it in function.items() if key != "name" and it and not is_bookkeeping(key)]
    if arguments is None and strays:
        raise BadRecord(f"a tool call has {quoted(strays[0])} but no 'arguments'", "Rename the field.")
    arguments = {} if arguments is None else arguments
    if not isinstance(arguments, dict):
        raise wrong_type("a tool call's 'arguments'", arguments, "an object")
    identity = {"id": call["id"]} if "id" in call else {}
    rest = {key: it for key, it in (call | function).items() if key != "name"}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}, rest
