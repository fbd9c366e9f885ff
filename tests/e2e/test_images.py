"""Every form, on a tiny projector. Equal log probabilities show that the model read equal pixels in equal places."""

import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from benchmarks.support import models
from benchmarks.support.pictures import b64, file_of, noise, part, showing, uri
from benchmarks.support.serving import Bare, Warmslot
from benchmarks.support.talk import AS_BARE, ENDLESS, QUICK, reused, user
from tests.support.gallery import Gallery

CHAT, MARKER = "/v1/chat/completions", "<__media__>"
A, B = noise("a", (64, 48)), noise("b")
IMAGE_DATA = [{"id": 1, "data": b64(B)}, {"id": 12, "data": uri(A)}]
SCORED = {"max_tokens": 1, "temperature": 0, "cache_prompt": False, "grammar": 'root ::= "a"'}
SAID = {"role": "assistant", "content": "Yes."}


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    text = QUICK | {"model": models.one_layer_model()}
    listed = {
        "chat": text,
        "see": text | {"mmproj": models.tiny_projector(), "aliases": ["eyes"], "args": AS_BARE},
        "blind": text | {"plugins": {"images": {"vision_model": None}}},
        "misled": text | {"plugins": {"images": {"vision_model": "chat"}}},
    }
    plugins = {"images": {"vision_model": "eyes", "urls": {"allow": ["127.0.0.1"]}}, "loop_guard": False}
    with Warmslot(tmp_path_factory.mktemp("images"), models=listed, plugins=plugins) as warmslot:
        yield warmslot


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    flags = ("--mmproj", models.tiny_projector(), "-t", 1, "-np", 1, "-c", 2048)
    with Bare(tmp_path_factory.mktemp("bare"), models.one_layer_model(), *flags) as bare:
        yield bare


def seen(endpoint, messages=None, **fields):
    if messages:
        answer = endpoint.ok(CHAT, SCORED | {"messages": messages, "logprobs": True, "top_logprobs": 5} | fields)
        scores = answer["choices"][0]["logprobs"]["content"]
    else:
        scores = endpoint.ok("/completion", SCORED | {"n_probs": 5} | fields)["completion_probabilities"]
    return [(top["id"], top["logprob"]) for top in scores[0]["top_logprobs"]]


def test_the_scores_tell_pictures_and_their_order_apart(bare):
    orders = [(A, "x", B), (B, "x", A), (A, "x", A), (A, B, "x")]
    assert len({tuple(seen(bare, [showing(*order)])) for order in orders}) == len(orders)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ([user("[img-12]")], [showing(A)]),
        ([user("This [img-12] one?")], [showing("This ", A, " one?")]),
        ([user("[img-12], then [img-1][img-12]")], [showing(A, ", then ", B, A)]),
        ([user("Which?")], [showing(B, A, "Which?")]),
        ([user("[img-1]?"), SAID, user("And [img-12]")], [showing(B, "?"), SAID, showing("And ", A)]),
    ],
    ids=["alone", "between-texts", "several-and-twice", "no-tags", "turns"],
)
def test_image_data_in_a_chat(warmslot, bare, sent, meant):
    assert seen(warmslot, sent, image_data=IMAGE_DATA) == seen(bare, meant)


def test_every_form_of_a_completion(warmslot, bare):
    text, data = f"First {MARKER}, then {MARKER}. Colours?", [b64(A), b64(B)]
    live = text.replace(MARKER, bare.ok("/props").get("media_marker", MARKER))
    meant = seen(bare, prompt={"prompt_string": live, "multimodal_data": data})
    tagged = {"prompt": "First [img-12], then [img-1]. Colours?", "image_data": IMAGE_DATA}
    assert seen(warmslot, **tagged) == meant
    assert seen(warmslot, prompt={"prompt_string": text, "multimodal_data": [uri(A, "TIFF"), b64(B)]}) == meant
    assert seen(warmslot, prompt=text, multimodal_data=data) == meant
    answer = warmslot.ok("/v1/completions", SCORED | tagged | {"logprobs": 5})
    assert answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"] == meant[0][1]


def test_every_spelling_and_type_of_a_part(warmslot, bare):
    meant = seen(bare, [showing(A, "?")])
    wrapped = "\n".join(textwrap.wrap(b64(A).replace("+", "-").replace("/", "_").rstrip("="), 76))
    with Gallery() as gallery:
        gallery.pages["/a"] = file_of(A, "WEBP", lossless=True)
        urls = [uri(A, "BMP"), uri(A.rotate(90, expand=True), orientation=6), wrapped, *[f"{gallery.url}/a"] * 2]
        for one in [{"type": "image_url", "image_url": uri(A)}, *map(part, urls)]:
            assert seen(warmslot, [showing(one, "?")]) == meant
    clear, white = Image.new("RGBA", A.size, (255, 0, 0, 0)), Image.new("RGB", A.size, "white")
    assert seen(warmslot, [showing(clear)]) == seen(bare, [showing(white)])
    for kind in ("JPEG", "AVIF", "GIF", "HEIF"):
        assert warmslot.chat([showing(part(uri(A, kind)))], **SCORED)["model"] == "see"


def test_an_image_in_a_tool_result(warmslot):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    start = [user("Look."), {"role": "assistant", "content": "", "tool_calls": [call]}]

    def after(result):
        return seen(warmslot, [*start, showing("Here:", result, role="tool") | {"tool_call_id": "c"}])

    assert after(part(uri(A, "WEBP", lossless=True))) == after(A) != after(B)


def test_an_image_that_no_tag_names_is_left_out_and_the_response_says_so(warmslot):
    answer = warmslot.chat([user("[img-12]")], image_data=IMAGE_DATA, **SCORED)
    assert answer["warmslot"]["images_left_out"] == [1]


def test_the_response_names_the_model_that_answered(warmslot):
    assert warmslot.chat([user("Hi")], model="chat")["model"] == "chat"
    assert {event["model"] for event in warmslot.events(CHAT, SCORED | {"messages": [showing(A)]})} == {"see"}
    assert warmslot.ok("/completion", SCORED | {"prompt": "", "image_data": IMAGE_DATA})["model"] == "see"
    later = warmslot.chat([showing(A), SAID, user("Thanks.")], model="chat", **SCORED)
    assert (later["model"], later["warmslot"]) == ("chat", {"repaired": {"left_out": ["messages[0].content[0]"]}})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": "blind", "messages": [showing(A)]}, "`blind` can't see images"),
        ({"model": "misled", "messages": [showing(A)]}, "mmproj"),
        ({"messages": [user("[img-2]")], "image_data": IMAGE_DATA}, "no image with the id 2"),
        ({"messages": [showing(A, part(uri(file_of(B)[:999])))]}, "`messages[0].content[1].image_url` is a damaged"),
        ({"messages": [user("?")], "image_data": [{"id": 1, "data": "AAAA"}]}, "`image_data[0].data` is damaged"),
        ({"messages": [showing(part("file:///nowhere.png"))]}, "not fetched"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(warmslot, fields, words):
    status, answer = warmslot.call(CHAT, SCORED | fields | {"stream": True})
    assert (status, words in answer["error"]["message"]) == (400, True), answer


def test_a_refused_url_is_fetched_by_nobody(warmslot):
    with Gallery("127.0.0.2") as gallery:
        status, answer = warmslot.call(CHAT, SCORED | {"messages": [showing(part(f"{gallery.url}/a"))]})
    assert (status, answer["error"]["code"], gallery.connections) == (400, "image_url_refused", 0)


def test_pictures_under_the_same_words_are_not_confused_and_leak_nothing(warmslot):
    asked = [[showing("What is it?", A, "Say.")], [showing("What is it?", B, "Say.")], [user("What is it?Say.")]]
    cold = [dict(seen(warmslot, messages, model="see")) for messages in asked]
    servers = warmslot.servers()
    for index in (0, 1, 2, 0, 0, 1):
        warm = dict(seen(warmslot, asked[index], model="see", cache_prompt=True))
        gaps = [sum(abs(score - one.get(token, -99)) for token, score in warm.items()) for one in cold]
        assert gaps[index] < 0.1 * sorted(gaps)[1]
    assert warmslot.servers() == servers


def test_streams_flow_while_a_large_photograph_is_prepared_and_a_later_turn_does_not_decode_it(warmslot):
    photograph = noise("photograph", (600, 400)).resize((6000, 4000))
    data = file_of(photograph, "JPEG", orientation=6, progressive=True)
    sent, arrivals = threading.Event(), []

    def page(handler):
        handler.begin(200, {"Content-Length": len(data)})
        handler.wfile.write(data)
        sent.set()

    with Gallery() as gallery, ThreadPoolExecutor() as pool:
        gallery.pages["/large"] = page
        messages = [showing(part(f"{gallery.url}/large"), "What is it?")]
        stream = warmslot.events("/completion", ENDLESS | {"model": "chat", "prompt": "Once"})
        next(stream)
        first = pool.submit(warmslot.chat, messages, grammar=SCORED["grammar"])
        for _ in stream:
            if first.done():
                break
            arrivals.append(sent.is_set())
        stream.close()
    assert sum(arrivals) >= 10
    shrunk = {"repaired": {"image_shrunk": ["messages[0].content[0].image_url"]}}
    assert first.result()["warmslot"] == {"images_decoded": 1, **shrunk}

    inline = [showing(part(uri(data)), "What is it?")]
    assert warmslot.chat(inline, grammar=SCORED["grammar"])["warmslot"] == {"images_decoded": 1, **shrunk}
    for opening in (messages, inline):
        later = warmslot.chat([*opening, SAID, user("More?")], model="see", grammar=SCORED["grammar"])
        assert later["warmslot"] == shrunk
        assert reused(later) >= first.result()["usage"]["prompt_tokens"]


def test_a_server_that_runs_elsewhere_gets_prepared_images_too(bare, tmp_path):
    with Warmslot(tmp_path, models={"far": {"urls": [bare.url]}}) as front:
        assert seen(front, [user("[img-12]?")], image_data=[{"id": 12, "data": b64(A, "TIFF")}]) == seen(
            bare, [showing(A, "?")]
        )


def test_a_template_that_would_lose_an_image_is_named(tmp_path):
    (template := tmp_path / "last.jinja").write_text("{{ messages[-1].content }}")
    model = {"mmproj": models.tiny_projector(), "args": ["-t", "1", "--chat-template-file", template]}
    with Warmslot(tmp_path, QUICK | model, plugins={"canonicalize": False}) as warmslot:
        status, answer = warmslot.call(CHAT, SCORED | {"messages": [showing(A), SAID, showing(B)]})
    assert (status, "template leaves out" in answer["error"]["message"]) == (400, True)
