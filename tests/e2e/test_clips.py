"""Audio and video, on tiny projectors. Equal log probabilities show that the model read the same clip."""

import contextlib
import http.client
import json
import textwrap

import openai
import pytest

from benchmarks.support import models
from benchmarks.support.pictures import b64, showing
from benchmarks.support.serving import Bare, Warmslot
from benchmarks.support.talk import QUICK, evaluated, prose, reused, user
from tests.support import clips
from tests.support.clips import CLIP_TOKENS, audio_part, sound, video, video_part
from tests.support.gallery import Gallery

CHAT, TRANSCRIPTIONS = "/v1/chat/completions", "/v1/audio/transcriptions"
BODY_LIMIT = 1024**2
PLAIN = {"grammar": 'root ::= "a"'}
SPOKEN = {"grammar": 'root ::= "one two three"'}
KINDS = {"hear": lambda seed: audio_part(sound(seed)), "see": lambda seed: video_part(video(seed))}
each_kind = pytest.mark.parametrize("model", KINDS)


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    return clips.write_audio_projector(tmp_path_factory.mktemp("projector") / "audio.gguf")


@pytest.fixture(scope="module")
def listed(tmp_path_factory, projector):
    text = QUICK | {"model": models.one_layer_model()}
    ffmpeg = ["--video-ffmpeg-dir", clips.write_ffmpeg(tmp_path_factory.mktemp("ffmpeg"))]
    return {
        "chat": text,
        "hear": text | {"mmproj": projector},
        "see": text | {"mmproj": models.tiny_projector(), "args": [*QUICK["args"], *ffmpeg]},
        "old": text | {"mmproj": projector, "llama_server": models.conda_server()},
        "old see": text | {"mmproj": models.tiny_projector(), "llama_server": models.conda_server()},
    }


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory, listed):
    folder = tmp_path_factory.mktemp("clips")
    plugins = {"images": {"vision_model": "see", "urls": {"allow": ["127.0.0.1"]}}}
    settings = {"llama_server": models.current_server(), "plugins": plugins, "limits": {"body": BODY_LIMIT}}
    with Warmslot(folder, models=listed, **settings) as warmslot:
        yield warmslot


@pytest.fixture(scope="module")
def bare(tmp_path_factory, projector):
    flags = ("--mmproj", projector, "-t", 1, "-np", 1, "-c", 2048)
    with Bare(
        tmp_path_factory.mktemp("bare"), models.one_layer_model(), *flags, binary=models.current_server()
    ) as bare:
        yield bare


def scores(endpoint, part, model):
    fields = PLAIN | {"model": model, "cache_prompt": False, "logprobs": True, "top_logprobs": 5}
    answer = endpoint.chat([showing(part, "What is it?")], **fields)
    return [top["logprob"] for top in answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def transcribe(endpoint, file, model="hear", extra=SPOKEN, **fields):
    return endpoint.sdk().audio.transcriptions.create(model=model, file=("a.wav", file), extra_body=extra, **fields)


def test_audio_reaches_the_model_in_every_spelling(warmslot, bare):
    expected = scores(bare, audio_part(sound(1)), "hear")
    assert expected != scores(bare, audio_part(sound(2)), "hear")
    with Gallery() as gallery:
        gallery.pages["/a.wav"] = sound(1)
        wrapped = "data:audio/wav;base64," + "\n".join(textwrap.wrap(b64(sound(1))))
        for value in ({"data": b64(sound(1))}, {"data": wrapped}, {"url": f"{gallery.url}/a.wav"}):
            assert scores(warmslot, {"type": "input_audio", "input_audio": value}, "hear") == expected


@pytest.mark.parametrize("model", ["hear", "old"])
def test_a_raw_prompt_may_hold_audio_and_end_with_it(warmslot, model):
    prompt = {"prompt_string": "<__media__>", "multimodal_data": [b64(sound("last"))]}
    for _ in range(2):
        answer = warmslot.ok("/completion", {"model": model, "prompt": prompt, "n_predict": 1})
        assert (answer["model"], answer["warmslot"]["repaired"]) == (model, {"newline_added": ["prompt"]})
        assert answer["tokens_evaluated"] > CLIP_TOKENS


def test_a_video_goes_to_the_vision_model_in_every_spelling(warmslot):
    expected = scores(warmslot, video_part(video(1)), "see")
    assert expected != scores(warmslot, video_part(video(2)), "see")
    with Gallery() as gallery:
        gallery.pages["/a.mp4"] = video(1)
        url = f"{gallery.url}/a.mp4"
        for value in ({"url": f"data:video/mp4;base64,{b64(video(1))}"}, {"url": url}, url):
            assert scores(warmslot, {"type": "video_url", "video_url": value}, "chat") == expected


@each_kind
def test_clips_under_the_same_words_are_told_apart_and_each_stays_warm(warmslot, model):
    chats = [[showing(KINDS[model](f"apart {number}"), "What is it?")] for number in range(2)]
    firsts = [warmslot.chat(chat, model=model, **PLAIN) for chat in chats]
    assert all(evaluated(first) > CLIP_TOKENS for first in firsts)
    for chat, first in zip(chats, firsts, strict=True):
        second = warmslot.chat([*chat, first["choices"][0]["message"], user("Sure?")], model=model, **PLAIN)
        assert reused(second) >= first["usage"]["prompt_tokens"]


@each_kind
def test_after_a_trim_the_clips_that_stay_are_encoded_by_idle_prefill(tmp_path, listed, model):
    keys = listed[model] | {"context": 850, "llama_server": models.current_server()}
    with Warmslot(tmp_path, keys, plugins={"overflow": {"policy": "trim"}}) as warmslot:
        messages = []
        for turn in range(9):
            answer = warmslot.chat(messages := [*messages, showing(KINDS[model](turn), "And this?")], **PLAIN)
            messages.append(answer["choices"][0]["message"])
            warmslot.settle()
            assert evaluated(answer) < 2 * CLIP_TOKENS
        assert answer["warmslot"]["trimmed_messages"]
        assert warmslot.status()["events"]["idle_slice"]


@pytest.mark.parametrize(
    ("model", "kind", "cause"),
    [
        ("chat", "hear", "audio input"),
        ("see", "hear", "audio input"),
        ("old see", "see", "too old for video"),
    ],
)
def test_a_model_that_cannot_take_a_clip_says_so(warmslot, model, kind, cause):
    status, answer = warmslot.call(CHAT, {"model": model, "messages": [showing(KINDS[kind](1))]})
    assert status == 400
    assert cause in answer["error"]["message"]


@each_kind
def test_the_template_shows_a_marker_and_fetches_nothing(warmslot, model):
    with Gallery() as gallery:
        kind = {"hear": "input_audio", "see": "video_url"}[model]
        body = {"model": model, "messages": [showing("a", {"type": kind, kind: {"url": gallery.url}}, "b")]}
        assert "a<__media__>b" in warmslot.ok("/apply-template", body)["prompt"]
        assert not gallery.connections


def test_loaded_models_list_what_they_take(warmslot):
    for model, taken in {"chat": [], "hear": ["audio"], "see": ["image", "video"]}.items():
        warmslot.chat([user("a")], model=model)
        assert warmslot.ok(f"/v1/models/{model}")["architecture"]["input_modalities"] == ["text", *taken]


def test_props_has_every_field_of_the_bare_servers(warmslot, bare):
    assert warmslot.ok("/props?model=hear").keys() == bare.ok("/props").keys()


@pytest.mark.parametrize("route", ["/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"])
def test_a_chat_is_counted_as_the_bare_server_does_even_with_new_clips(warmslot, bare, route):
    for message in (user(prose(1, 50)), showing(audio_part(sound(route)), "a", audio_part(sound(route * 2)))):
        body = {"model": "hear", "messages": [message]}
        assert warmslot.ok(route, body) == bare.ok(route, body)


def test_a_response_is_counted_as_the_bare_server_does(warmslot, bare):
    body = {"model": "hear", "input": prose(2, 50)}
    assert warmslot.ok("/responses/input_tokens", body) == bare.ok("/responses/input_tokens", body)


def test_an_older_server_counts_a_clip_that_it_has_heard(warmslot):
    body = {"model": "old", "messages": [showing(audio_part(sound(1)))]}
    used = warmslot.ok(CHAT, body | {"max_tokens": 1})["usage"]["prompt_tokens"]
    warmslot.settle("old")
    assert warmslot.ok(f"{CHAT}/input_tokens", body)["input_tokens"] == used


@pytest.mark.parametrize("fields", [{}, {"prompt": "Write it down.", "language": "de"}])
def test_a_transcription_is_the_bare_servers(warmslot, bare, fields):
    ours, theirs = (transcribe(one, sound(3), temperature=0, **fields) for one in (warmslot, bare))
    assert (ours.text, ours.usage.input_tokens) == ("one two three", theirs.usage.input_tokens)
    assert ours.to_dict().keys() == theirs.to_dict().keys()


@pytest.mark.parametrize("model", ["hear", "old"])
def test_a_transcription_streams_or_comes_as_text(warmslot, model):
    *pieces, done = transcribe(warmslot, sound(4), model, stream=True)
    assert {piece.type for piece in pieces} == {"transcript.text.delta"}
    assert "".join(piece.delta for piece in pieces) == done.text == "one two three"
    assert transcribe(warmslot, sound(4), model, response_format="text") == "one two three"


def test_a_transcription_is_guarded_and_recorded(warmslot):
    looping = {"temperature": 0, "max_tokens": 1500}  # A model of one layer writes only blank lines.
    api = warmslot.sdk().audio.transcriptions.with_raw_response
    raw = api.create(model="hear", file=("a.wav", sound(5)), extra_body=looping, timestamp_granularities=["word"])
    notes = json.loads(raw.text)["warmslot"]
    assert notes == {"stopped": "whitespace", "ignored": ["timestamp_granularities"]}
    assert warmslot.record({"id": raw.headers["X-Request-Id"]})["notes"] == notes


@pytest.mark.parametrize(
    ("file", "fields", "status", "problem"),
    [
        (sound(1), {"model": "chat"}, 400, "audio input is not supported"),
        (sound(1), {"response_format": "srt"}, 400, "`response_format` must be"),
        (sound(1), {"extra": {"max_tokens": "many"}}, 400, "`max_tokens` must be a whole number"),
        (sound(1)[:20], {}, 400, "Failed to load"),
        (b"", {}, 400, "`file` must be"),
        (b"OggS" * 9, {"stream": True}, 400, "`file` is not audio of a known type"),
        (bytes(BODY_LIMIT), {}, 413, "larger than"),
    ],
    ids=["deaf", "format", "field", "damaged", "empty", "type", "large"],
)
def test_a_bad_transcription_is_refused_with_its_cause(warmslot, file, fields, status, problem):
    with pytest.raises(openai.APIStatusError, match=problem) as refusal:
        transcribe(warmslot, file, **fields)
    assert refusal.value.status_code == status


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b"a"),
        ("multipart/form-data; boundary=b", b"--b\r\nContent-Disposition: form-data; name=a\r\n\r\ncut short"),
        ("multipart/form-data; boundary=b", b"--b\r\nnot a header\r\n\r\na\r\n--b--\r\n"),
        ("multipart/form-data; boundary=b", b"--b\r\nContent-Disposition: form-data; name=a\r\n\r\n\xff\r\n--b--\r\n"),
    ],
)
def test_a_malformed_form_is_refused(warmslot, kind, body):
    status, answer = warmslot.call("/audio/transcriptions", body, {"Content-Type": kind})
    assert (status, answer["error"]["code"]) == (400, "invalid_body")


def test_an_upload_of_unstated_length_is_bounded_too(warmslot):
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
    connection = http.client.HTTPConnection("127.0.0.1", warmslot.port)
    with contextlib.closing(connection):
        pieces = [head, bytes(BODY_LIMIT + 1), b"\r\n--b--\r\n"]
        connection.request("POST", TRANSCRIPTIONS, iter(pieces), {"Content-Type": "multipart/form-data; boundary=b"})
        assert connection.getresponse().status == 413
