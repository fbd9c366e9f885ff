import pytest

from tests.support.documents import attached, pdf
from tests.support.templates import assistant, user
from warmslot.plugin import RequestError
from warmslot.testing import Harness
from warmslot_plugins import files
from warmslot_plugins.files import Files

TEXT = "Le café est déjà prêt, à côté de la fenêtre."
PROGRAM = b"\x7fELF\x02\x01\x01" + bytes(range(256)) * 4


def read(content, **settings):
    return Harness(Files, settings).chat([user([attached(content)])]).request.messages[0]["content"][0]["text"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(encoding):
    assert read(TEXT.encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сегодня хорошая погода, и мы пойдём гулять в парк.", "cp1251"),
        ("今日は天気がいいので、公園へ散歩に行きます。", "shift_jis"),
    ],
)
def test_other_scripts_are_not_taken_for_western_text(text, encoding):
    assert read(text.encode(encoding)) == text


def test_text_that_mentions_a_pdfs_header_is_text():
    assert read(b"It starts with\n%PDF-1.4") == "It starts with\n%PDF-1.4"


def test_a_pdf_is_read_once_for_a_scope_and_cut_at_the_limit(monkeypatch):
    harness, history = (
        Harness(Files, {"max_characters": 29}),
        [user([attached(pdf("Tides", "Ebb and flow"), filename="a.pdf")])],
    )
    first = harness.chat(history)
    assert "a.pdf\n[Page 1]\nTides\n\n[Page 2]\nEbb \n[The rest of the file was left out.]" in first.prompt.text
    assert first.request.notes["repaired"] == {"file_as_text": ["messages[0].content[0]"]}
    monkeypatch.setattr(files, "read", None)
    assert harness.chat([*history, assistant("OK"), user("More")]).prompt.text.startswith(first.prompt.history)
    with pytest.raises(TypeError):
        harness.chat(history, scope="another")


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        (PROGRAM, {}, "neither text nor a PDF"),
        (pdf(""), {}, "holds no text"),
        (b"%PDF-1.4 and nothing more", {}, "damaged"),
        (pdf("Tides"), {"seconds": 0.001}, "takes over 0.001 seconds"),
    ],
    ids=["program", "scan", "damaged", "slow"],
)
def test_a_file_with_no_text_is_refused_when_attached_and_a_note_afterwards(content, settings, cause):
    harness, history = Harness(Files, settings), [user([attached(content)])]
    with pytest.raises(RequestError, match=cause):
        harness.chat(history)
    later = harness.chat([*history, user("Never mind")])
    assert "[A file was left out: " in later.prompt.text
    assert later.request.notes["repaired"] == {"left_out": ["messages[0].content[0]"]}
