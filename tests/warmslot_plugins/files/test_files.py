import pytest

from benchmarks.support.pictures import file_of, noise, opened
from benchmarks.support.templates import assistant, user
from tests.support.documents import attached, pdf, picture
from warmslot.plugin import ModelCard, RequestError
from warmslot.testing import Harness
from warmslot_plugins import files
from warmslot_plugins.files import Files

TEXT = "Le café est déjà prêt, à côté de la fenêtre."
PROGRAM = b"\x7fELF\x02\x01\x01" + bytes(range(256)) * 4


def read(content, **settings):
    outcome = Harness(Files, settings, context=10**6).chat([user([attached(content)])])
    return outcome.request.messages[0]["content"][0]["text"]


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


@pytest.mark.parametrize("text", ["José,São Paulo\nZoë,Köln", "It costs £5, at most.", "Smörgåsbord på ön"])
def test_western_text_that_fits_other_code_pages_is_read_as_western(text):
    """charset-normalizer alone misreads each."""
    assert read(text.encode("cp1252")) == text


def test_a_stray_nul_does_not_make_text_unreadable():
    assert read(f"{TEXT}\0{TEXT}".encode()) == f"{TEXT}\ufffd{TEXT}"


def test_utf_8_is_never_taken_for_another_encoding():
    assert read(TEXT.encode() * 20) == TEXT * 20


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16"])
def test_a_long_text_is_read_wherever_its_sample_ends(encoding):
    text = "a" + "今日は天気がいいので、公園へ散歩に行きます。\r\n" * 7000
    assert read(text.encode(encoding)) == text


def test_a_forms_values_and_a_readers_comments_are_text():
    field = "/Subtype/Widget/Rect[70 95 200 112]"
    elsewhere = "/Subtype/Widget/Rect[400 10 420 30]"
    box = f"{elsewhere}/FT/Btn/AP<</N<</Yes 3 0 R/Off 3 0 R>>>>"
    annotations = [
        f"{field}/FT/Tx/T(Text1)/V(Lovelace)",
        f"{elsewhere}/FT/Tx/T(Text2)/TU(Town)",
        f"{box}/T(Married)/V/Yes/AS/Yes",
        f"{box}/T(Smoker)/V/Off/AS/Off",
        f"{elsewhere}/FT/Ch/Ff 131072/T(Country)/Opt[[(1)(Peru)][(2)(Chad)]]/V(2)",
        f"{elsewhere}/FT/Ch/Ff 2097152/T(Pets)/Opt[(Cat)(Dog)(Eel)]/V[(Cat)(Eel)]",
        f"{elsewhere}/FT/Tx/Ff 8192/T(PIN)/V(4711)",
        f"{elsewhere}/FT/Tx/F 2/T(Hidden)/V(unseen)",
        "/Subtype/FreeText/Rect[0 0 90 20]/Contents(Typed on top)",
        "/Subtype/StrikeOut/Rect[15 95 70 112]/Contents(Not needed)",
    ]
    assert read(pdf("Surname", annotations=annotations)).splitlines() == [
        "[Page 1]",
        "Surname",
        "[Field Text1, beside Surname: Lovelace]",
        "[Field Town: ]",
        "[Field Married: checked]",
        "[Field Smoker: not checked]",
        "[Field Country: Chad]",
        "[Field Pets: Cat, Eel]",
        "[Comment: Typed on top]",
        "[Struck out: Surname]",
        "[Comment: Not needed]",
    ]


def test_what_a_text_cannot_show_is_named_and_reported():
    file = pdf(("Logo", picture(20, 20)), ("Chart", picture(300, 100)), ("3", picture(600, 200)), "")
    outcome = Harness(Files).chat([user([attached(file)])])
    assert outcome.request.messages[0]["content"][0]["text"].split("\n\n") == [
        "[Page 1]\nLogo",
        "[Page 2]\nChart\n[This page's pictures were left out.]",
        "[Page 3]\n3\n[This page's pictures were left out.]",
    ]
    assert outcome.request.notes["repaired"]["file_in_part"] == ["messages[0].content[0]"]


def test_a_model_that_sees_is_shown_scanned_pages_in_their_place():
    scan, harness = ("", picture(600, 200)), Harness(Files, {"max_scans": 1}, models=[ModelCard(name="a", vision=True)])
    parts = harness.chat([user([attached(pdf(scan, "Tides", scan))])]).request.messages[0]["content"]
    assert [part.get("text") for part in parts] == [
        "[Page 1]",
        None,
        "[Page 2]\nTides\n\n[Page 3]\n[This page's pictures were left out.]",
    ]
    assert opened(parts[1]["image_url"]["url"]).getpixel((9, 9)) == (128, 128, 128)


def test_a_picture_that_is_attached_as_a_file_is_told_by_its_bytes():
    harness = Harness(Files, models=[ModelCard(name="a", vision=True)])
    (part,) = harness.chat([user([attached(file_of(noise(1)))])]).request.messages[0]["content"]
    assert opened(part["image_url"]["url"]).size == (64, 64)


def test_reading_ends_once_a_requests_files_hold_too_much_text():
    with pytest.raises(RequestError, match="more than 25 characters") as refusal:
        Harness(Files, {"max_total_characters": 25}).chat(
            [user([attached(b"ten chars."), *(attached(b"x" * 9) for _ in range(400))])]
        )
    assert (refusal.value.status, refusal.value.param) == (413, "messages[0].content[2]")


async def test_extracted_text_counts_against_the_bodys_limit(serve):
    proxy, file = (
        await serve(limits={"body": 8000}),
        attached(pdf("Tides", annotations=["/Subtype/Text/Contents(" + "x" * 900 + ")"])),
    )
    many = attached(pdf(*["a"] * 9, annotations=["/Subtype/Text/Contents(" + "x" * 900 + ")"]))
    assert (await proxy.chat([file]))[0] == 200
    status, answer = await proxy.chat([many])
    assert (status, answer["error"]["code"]) == (413, "body_too_large")


def test_text_that_mentions_a_pdfs_header_is_text():
    assert read(b"It starts with\n%PDF-1.4") == "It starts with\n%PDF-1.4"


def test_a_pdf_is_read_once_for_a_scope_and_cut_at_the_limit(monkeypatch):
    harness, history = (
        Harness(Files, {"max_characters": 29}),
        [user([attached(pdf("Tides", "Ebb and flow"), filename="a.pdf")])],
    )
    first = harness.chat(history)
    assert "a.pdf\n[Page 1]\nTides\n\n[Page 2]\nEbb \n[The rest of the file was left out.]" in first.prompt.text
    assert first.request.notes["repaired"] == {
        kind: ["messages[0].content[0]"] for kind in ("file_as_text", "file_in_part")
    }
    monkeypatch.setattr(files, "read", None)
    assert harness.chat([*history, assistant("OK"), user("More")]).prompt.text.startswith(first.prompt.history)
    with pytest.raises(TypeError):
        harness.chat(history, scope="another")


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        (PROGRAM, {}, "neither text nor a PDF"),
        (pdf(("", picture(600, 200))), {}, "holds no text"),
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
