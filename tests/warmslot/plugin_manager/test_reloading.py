"""After an edit, a plugin's new code runs, or the log says why it does not."""

import asyncio
import logging

import pytest

from tests.support.in_process import eventually
from warmslot import file_watch
from warmslot.plugin_manager import hook_runner
from warmslot.plugin_manager.discovery import find_plugin

PLUGIN = """
import asyncio
from warmslot.plugin import Plugin, hook
%s

class Mine(Plugin):
    word = WORD

    @hook
    async def model_started(self):
        if self.word == "hang":
            await asyncio.Event().wait()

    @hook
    def request_started(self, request):
        request.notes["word"] = self.word
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.setattr(file_watch, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(hook_runner, "NOTICE_SECONDS", 0.01)
    monkeypatch.syspath_prepend("")  # It is restored afterwards.
    caplog.set_level(logging.INFO)


def write(file, word):
    file.write_text(PLUGIN % f"WORD = {word!r}")


async def word_of(proxy):
    return (await proxy.chat("Hi"))[1]["warmslot"]["word"]


async def logged(caplog, text):
    await eventually(lambda: text in caplog.text)
    caplog.clear()


def test_each_file_imports_the_module_beside_it_and_gets_it_anew_after_an_edit(tmp_path):
    def word_in(name):
        return find_plugin("mine", tmp_path / name / "mine.py")[0].word

    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.py").write_text(PLUGIN % "import colorsys\nfrom words_beside import WORD")
        (tmp_path / name / "words_beside.py").write_text(f"WORD = {name!r}")
        (tmp_path / name / "colorsys.py").write_text("raise SystemError('It hides a library.')")
    assert [word_in(name) for name in "aba"] == ["a", "b", "a"]
    (tmp_path / "a" / "words_beside.py").write_text("WORD = 'new'")
    assert [word_in(name) for name in "ab"] == ["new", "b"]


async def test_saves_take_effect_after_a_hang_at_the_start_a_hang_in_a_reload_and_a_mistake(whole_service, caplog):
    file, beside = whole_service.folder / "mine.py", whole_service.folder / "word_beside.py"
    write(file, "hang")
    starting = asyncio.create_task(whole_service.start(plugins={"mine": {"path": file}}))
    await logged(caplog, "Plugin `mine` is still in model_started")
    write(file, "first")
    proxy = await starting
    assert "`mine` was cancelled before it had finished model_started" in caplog.text
    assert await word_of(proxy) == "first"

    write(file, "hang")
    await logged(caplog, "Plugin `mine` is still in model_started")
    assert await word_of(proxy) == "first"
    beside.write_text("WORD = 'second'")
    file.write_text(PLUGIN % "from word_beside import WORD")
    await logged(caplog, "The new configuration is in force")
    assert await word_of(proxy) == "second"

    beside.write_text("WORD = ")
    await logged(caplog, "SyntaxError")
    beside.write_text("WORD = 'third'")
    await logged(caplog, "The new configuration is in force")
    assert await word_of(proxy) == "third"

    other = whole_service.folder / "other.py"
    other.write_text(PLUGIN.replace("@hook", "") % "WORD = 'fourth'")
    proxy.config["plugins"] = {"other": {"path": other}}
    proxy._source()
    await logged(caplog, "`model_started` has no `@hook`")
    write(other, "fourth")
    await logged(caplog, "The new configuration is in force")
    assert await word_of(proxy) == "fourth"


async def test_an_edited_package_needs_a_restart(whole_service, caplog, monkeypatch):
    site = whole_service.folder / "site"
    for folder in ("edited", "edited-1.dist-info"):
        (site / folder).mkdir(parents=True)
    (site / "edited-1.dist-info/METADATA").write_text("Name: edited\nVersion: 1\n")
    (site / "edited-1.dist-info/entry_points.txt").write_text("[warmslot.plugins]\nmine = edited:Mine\n")
    (site / "edited/__init__.py").write_text(PLUGIN % "from edited.words import WORD")
    (site / "edited/words.py").write_text("WORD = 'old'")
    monkeypatch.syspath_prepend(site)
    proxy = await whole_service.start(plugins={"mine": True})
    proxy._source()
    await logged(caplog, "The new configuration is in force")
    (site / "edited/words.py").write_text("WORD = 'newer'")
    proxy._source()
    await logged(caplog, "A restart is needed for the new code of `mine`")
    assert await word_of(proxy) == "old"
