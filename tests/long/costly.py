"""Grammars and schemas that cost llama-server much, beside cheap ones of the same kind."""

from collections.abc import Callable

from warmslot.plugin import JSON


def _chain(body: str, last: str = '"x"') -> str:
    """Thirty rules, in each of which NEXT stands for the one after it."""
    rules = [f"r{at} ::= {body.replace('NEXT', f'r{at + 1}')}" for at in range(30)]
    return "\n".join(["root ::= r0", *rules, f"r30 ::= {last}"])


def _words(count: int) -> list[str]:
    return [f"w{at * 7919:x}" for at in range(count)]


def _object(**properties: JSON) -> JSON:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _doubling(make: Callable[[JSON], JSON]) -> JSON:
    """Thirty definitions, each of which `make` builds from a reference to the next."""
    definitions = {f"d{at}": make({"$ref": f"#/$defs/d{at + 1}"}) for at in range(30)}
    return _object(a={"$ref": "#/$defs/d0"}) | {"$defs": definitions | {"d30": {"type": "integer"}}}


def _optional(count: int, value: JSON) -> JSON:
    return {"type": "object", "properties": dict.fromkeys(_words(count), value)}


GRAMMARS = {
    "plain": 'root ::= [a-z ]+ "."',
    "one letter": 'root ::= "a"',
    "empty": 'root ::= ""',
    "no such character": r"root ::= [^\x00-\U0010FFFF]",
    "a token": "root ::= <[5]> !<[6]>",
    "no such token": "root ::= <[999999]>",
    "words": 'root ::= ([a-z]+ " "?)*',
    "sums": 'root ::= term "+" root | term\nterm ::= "(" root ")" | [0-9]',
    "options that begin alike": _chain('NEXT "a" | NEXT "b"'),
    "options that begin alike, unseen": _chain('NEXT "a" | (NEXT "b")'),
    "empty rules that double": _chain("NEXT NEXT", '""'),
    "doubling with each letter": 'root ::= [a-z] root "b" | [a-y] root "c" | "."',
    "many parses of a token": "root ::= (" + " | ".join(f"[^e{digit}]" for digit in range(10)) + ")*",
    "repeats of repeats": 'root ::= ("ab" word | "ab" word | word)+\nword ::= ([a-z]+ | [a-y]+ | [a-x]+)+',
    "many optional items": "root ::= ([a-z]?){1000}",
    "long repetitions": "root ::= " + " ".join(["[a-z]{0,1999} [.]"] * 500),
    **{f"{count} words": "root ::= " + " | ".join(f'"{one}"' for one in _words(count)) for count in (1000, 20_000)},
}

_TREE = {"$ref": "#/$defs/tree"}
SCHEMAS = {
    "anything": {},
    "plain": _object(name={"type": "string", "maxLength": 20}, age={"type": "integer", "minimum": 0}),
    **{f"an enum of {count}": _object(a={"enum": _words(count)}) for count in (1000, 20_000)},
    "a long constant": _object(a={"const": "a" * 2**21}),
    **{f"{count} optional properties": _optional(count, {"type": "integer"}) for count in (200, 5000)},
    "long strings": _object(**{name: {"type": "string", "maxLength": 1000} for name in _words(2000)}),
    "an ambiguous pattern": _object(a={"type": "string", "pattern": "^(" + "|".join(["[a-z]+"] * 12) + ")+$"}),
    "unions that double": _doubling(lambda following: {"anyOf": [following, following]}),
    "objects that begin alike": _doubling(
        lambda following: {"anyOf": [_object(a=following, b={}), _object(a=following, c={})]}
    ),
    "a tree whose kinds begin alike": _object(a=_TREE)
    | {"$defs": {"tree": {"anyOf": [_object(left=_TREE, op={"const": op}) for op in "+-*/"] + [{"type": "null"}]}}},
    "a tree whose kinds differ at once": _object(a=_TREE)
    | {"$defs": {"tree": {"anyOf": [_object(op={"const": op}, left=_TREE) for op in "+-*/"] + [{"type": "null"}]}}},
}
