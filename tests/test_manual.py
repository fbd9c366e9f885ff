"""The manual's generated pages are current, its links lead somewhere, and its YAML is valid."""

import functools
import re
from pathlib import Path
from urllib.parse import urlsplit

import jsonschema
import pytest
import yaml
from markdown_it import MarkdownIt

from scripts import reference
from warmslot.cli.json_schema import json_schema
from warmslot_plugins import BUILT_IN

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    targets = (urlsplit(child.attrs.get("href") or child.attrs.get("src") or "") for child in inline)
    return [
        ((page.parent / url.path).resolve() if url.path else page, url.fragment)
        for url in targets
        if not url.scheme and (url.path or url.fragment)
    ]


def anchors(page):
    """As GitHub spells them."""
    headings = (tokens(page)[at + 1].content for at, token in enumerate(tokens(page)) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_reference_is_current(page):
    assert (reference.DOCS / page).read_text() == reference.current(page), "Run `python scripts/reference.py`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} <= {README}


def test_every_configuration_in_the_manual_is_valid():
    validator = jsonschema.Draft202012Validator(json_schema(BUILT_IN))
    blocks = [yaml.safe_load(token.content) for page in PAGES for token in tokens(page) if token.info == "yaml"]
    configurations = [block for block in blocks if isinstance(block, dict)]
    assert configurations
    assert [error.message for one in configurations for error in validator.iter_errors(one)] == []
