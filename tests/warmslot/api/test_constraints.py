import json
import re

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmslot.plugin import Request, RequestError, Schema
from warmslot.validation.grammar import Grammar
from warmslot.validation.patterns import translate
from warmslot.validation.reply_schemas import take_tool_schemas
from warmslot.validation.schemas import compilable

JSON_GRAMMAR = r"""
root   ::= object  # a comment
value  ::= object | "[" ws ( value ("," ws value)* )? "]" ws | string | "-"? [0-9]{1,16} | <[5]> | !<|x|> .
object ::=
  "{" ws (
            string ":" ws value
    ("," ws string ":" ws value)*
  )? "}" ws
string ::= "\"" ( [^"\\\x7F\x00-\x1F] | "\\" ["\\bfnrt] )* "\"" ws
ws ::= | " " | "\n" [ \t]{0,20}
"""


@pytest.mark.parametrize(
    ("text", "goes_on"),
    [
        (JSON_GRAMMAR, False),
        ('root ::= "a"', False),
        ('root ::= "[]" [\\n]*', True),
        ('root ::= ("a" "b")+', True),
        ('root ::= "a" root | "b" root', True),
        ('root ::= "a"* "b"?', False),
        ('root ::= "a"{2,} | "b"', False),
    ],
)
def test_whether_a_grammar_can_come_to_an_end(text, goes_on):
    assert Grammar(text).always_goes_on == goes_on


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a ::= "x"', "no rule `root`"),
        ("root ::= x", "no rule `x`"),
        ('root ::= "a"\nb ::= ("a"', "line 2"),
        ('root ::= "\\d"', "line 1"),
        ('root ::= b root "a"\nb ::= "b"?', "starts with itself"),
        ('root ::= ("a"*)*', "can be empty"),
        ('root ::= "a"{5,2}', "backwards"),
        ("%llguidance {}", "name ::="),
        ("root ::= " + "(" * 1000, "lacks"),
        ('root ::= "a"' + "?" * 5000, "too deeply"),
        ("root ::= " + "." * 70_000, "symbols"),
    ],
    ids=range(11),
)
def test_a_grammar_that_the_server_would_drop_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        Grammar(text)


@pytest.mark.parametrize(
    "pattern",
    [
        "[A-Z]+",
        "^*a$",
        "^(?=a)a$",
        "^(a*)*$",
        "^a{3000}$",
        "^(a{50}){50}$",
        "^a{3,2}$",
        "^a|b$",
        r"^\b$",
        r"^[z-a]$",
        "^a)$",
    ],
)
def test_a_pattern_beyond_the_server_has_no_translation(pattern):
    assert translate(pattern) is None


PIECES = [*'a1-()|*+?."$', r"\d", r"\w", r"\s", r"\S", r"\-", r"\.", r"\\", "(?:", "{1,2}"]
PIECES += [r"[a\-]", r"[^\d]", "[ -~]", r"[\w.-]", r"[\x22]"]


@given(
    st.lists(st.sampled_from(PIECES), max_size=5),
    st.sampled_from(["", "$"]),
    st.lists(st.text('a1-._ "\\\n', max_size=3), max_size=30),
)
def test_a_translation_matches_the_same_texts_as_json_spells_them(pieces, end, texts):
    pattern = f"^{''.join(pieces)}{end}"
    translated = translate(pattern)
    for text in texts if translated else ():
        is_match = re.match(pattern.replace("$", r"\Z"), text)
        assert bool(re.fullmatch(translated, json.dumps(text)[1:-1])) == bool(is_match)
        assert not re.fullmatch(translated, f'{text}"'.replace("\\", ""))
        assert translate(translated) == translated


def for_server(schema, **options):
    converted = compilable(Schema(orjson.dumps(schema), "p"), **options)
    return orjson.loads(converted.encoded), converted.taken_out


def test_what_cannot_be_enforced_is_described_and_reported():
    schema = {"properties": {"code": {"pattern": "[A-Z]+", "description": "A code."}, "n": {"pattern": r"^\d$"}}}
    relaxed, where = for_server(schema)
    assert relaxed["properties"] == {"code": {"description": "A code. (pattern: [A-Z]+)"}, "n": {"pattern": "^[0-9]$"}}
    assert where == ["p.properties.code.pattern"]


def test_a_sound_schema_is_left_as_it_is():
    node = {"type": "object", "properties": {"pattern": {"type": "array", "items": {"$ref": "#/$defs/a"}}}}
    tree = {"$defs": {"a": node}} | node
    assert for_server(tree) == (tree, [])


def test_definitions_that_double_at_each_step_are_merged_within_a_bound():
    def twice(name):
        return {"allOf": [{"$ref": f"#/$defs/{name}"}, {"required": []}]}

    levels = {str(n): {"properties": {"a": twice(n + 1), "b": twice(n + 1)}} for n in range(40)}
    merged, _ = for_server({"$defs": levels | {"40": {}}, "$ref": "#/$defs/0"})
    assert len(orjson.dumps(merged)) < 2**20


def test_tools_that_together_grow_too_large_are_refused():
    schema = {"properties": {"a": {"pattern": f"^{'.' * 1000}$"}}}
    tools = [{"function": {"name": str(number), "parameters": dict(schema)}} for number in range(1000)]
    with pytest.raises(RequestError, match="too large"):
        take_tool_schemas(Request(body={"tools": tools}))


KEYWORDS = ["$ref", "allOf", "anyOf", "oneOf", "properties", "$defs", "required", "enum", "type", "items"]
KEYWORDS += ["prefixItems", "additionalProperties", "multipleOf", "minimum", "maximum", "pattern", "a"]
LEAVES = st.sampled_from(["#", "#/$defs/a", "#/allOf/0", "#/items", "a", "integer", "^.$", 0, 2.5, True, False, None])
ANYTHING = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3)
)


@given(st.dictionaries(st.sampled_from(KEYWORDS), ANYTHING, max_size=4), st.booleans())
def test_any_schema_is_converted_or_refused_with_its_place(schema, is_tool):
    try:
        _, places = for_server(schema, is_tool=is_tool)
    except RequestError as error:
        places = [error.param]
    assert all(place.startswith("p") for place in places)
