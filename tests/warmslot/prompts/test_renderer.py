from benchmarks.support.templates import assistant, user
from warmslot.llamacpp import wrapper
from warmslot.plugin import Prompt, Request
from warmslot.prompts.media import Media
from warmslot.prompts.renderer import MANY_MESSAGES, Renderer


async def test_a_long_chat_goes_as_its_text_with_its_media_and_its_last_message():
    picture = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}])
    body = {"messages": [user("Hi"), picture, *[assistant("Yes."), user("Go.")] * MANY_MESSAGES]}
    own = Prompt(f"Hi {Media.of(body).tags[0]} and so on", "Assistant:")

    sent = await Renderer(None, "<marker>", is_wrapped=True).upstream_body(Request(body=body), own, own)
    assert sent["messages"] == [picture, user("Go.")]
    assert sent["chat_template_kwargs"] == {wrapper.HISTORY: "Hi <marker> and so on", wrapper.OPENING: "Assistant:"}
    assert await Renderer(None, "<marker>").upstream_body(Request(body=body), own, own) == body
