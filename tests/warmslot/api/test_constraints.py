import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmslot.validation.grammar import Grammar
from warmslot.validation.patterns import translate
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
    ["[A-Z]+", "^*a$", "^(?=a)a$", "^(a*)*$", "^a{3000}$", "^(a{50}){50}$", "^a{3,2}$", "^a|b$", r"^\S$", "^a)$"],
)
def test_a_pattern_beyond_the_server_has_no_translation(pattern):
    assert translate(pattern) is None


@given(
    st.lists(
        st.sampled_from([*"a1-()|*+?.", r"\d", r"\w", r"\-", r"\.", r"[a\-]", r"[^\d]", "(?:", "{1,2}"]), max_size=6
    ),
    st.lists(st.text("a1-._", max_size=4), max_size=20),
)
def test_a_translation_matches_the_same_texts(pieces, texts):
    pattern = f"^{''.join(pieces)}$"
    translated = translate(pattern)
    for text in texts if translated else ():
        assert bool(re.match(translated, text)) == bool(re.match(pattern, text))


def test_what_cannot_be_enforced_is_described_and_reported():
    schema = {"properties": {"code": {"pattern": "[A-Z]+", "description": "A code."}, "n": {"pattern": r"^\d$"}}}
    relaxed, where = compilable(schema, "p")
    assert relaxed["properties"] == {"code": {"description": "A code. (pattern: [A-Z]+)"}, "n": {"pattern": "^[0-9]$"}}
    assert where == ["p.properties.code.pattern"]


def test_a_sound_schema_is_left_as_it_is():
    tree = {"type": "object", "properties": {"pattern": {"type": "array", "items": {"$ref": "#"}, "maxItems": 3}}}
    assert compilable(tree, "p") == (tree, [])
