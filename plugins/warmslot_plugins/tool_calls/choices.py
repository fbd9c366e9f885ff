"""Functions whose parameters are a choice of objects, for templates that write each argument apart.

For those, the server looks for arguments only in the root's `properties`, and gives a call none if that is a choice.
"""

import orjson

from warmslot.plugin import JSON

_KEYWORDS = ("oneOf", "anyOf")


def is_choice(parameters: JSON) -> bool:
    return any(isinstance(parameters.get(keyword), list) for keyword in _KEYWORDS)


def as_one_object(function: JSON) -> JSON:
    """It takes the arguments of every choice. Which of them go together is described, and checked afterwards."""
    parameters = function["parameters"]
    choices = _choices(parameters)
    if not choices:
        return function
    forms: dict[str, dict[bytes, JSON]] = {}
    for choice in choices:
        for name, form in choice["properties"].items():
            forms.setdefault(name, {})[orjson.dumps(form)] = form
    properties = {name: _either(list(own.values())) for name, own in forms.items()}
    required = [name for name in properties if all(name in (choice.get("required") or ()) for choice in choices)]
    rest = {keyword: value for keyword, value in parameters.items() if keyword not in _KEYWORDS}
    function = function | {"parameters": rest | {"type": "object", "properties": properties, "required": required}}
    if len(choices) > 1:
        listed = orjson.dumps(choices).decode()
        function["description"] = f"{function['description']} (The arguments must match one of: {listed})".lstrip()
    return function


def _choices(schema: JSON) -> list[JSON]:
    if not is_choice(schema):
        return [schema] if isinstance(schema.get("properties"), dict) else []
    members = next(schema[keyword] for keyword in _KEYWORDS if isinstance(schema.get(keyword), list))
    return [choice for member in members if isinstance(member, dict) for choice in _choices(member)]


def _either(forms: list[JSON]) -> JSON:
    return forms[0] if len(forms) == 1 else {"anyOf": forms}
