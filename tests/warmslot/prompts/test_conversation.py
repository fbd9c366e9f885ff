import xxhash

from benchmarks.support.templates import assistant, system, user
from warmslot.plugin import Request
from warmslot.prompts.conversation import Conversation, digests
from warmslot.prompts.media import Media


def conversation(*messages, scope=""):
    return Conversation.of(Request(body={"messages": list(messages)}, scope=scope))


def picture(data):
    return user([{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": data}}])


def test_a_conversation_outlasts_what_clients_change_but_not_its_scope():
    first = conversation(system("It is 10:00."), user("Hi"))
    second = conversation(system("It is 10:05."), user("Hi"), assistant("Hello"), user("More"))
    assert (second.first, second.follows(first), first.follows(second)) == (first.first, True, False)
    assert (first.is_opening, second.is_opening) == (True, False)
    assert not conversation(user("Hi"), scope="other").follows(first)


def test_the_first_digest_is_the_one_that_released_snapshots_have():
    def stored(text):
        return xxhash.xxh3_64_hexdigest(text.encode())

    assert conversation(system("Be brief."), user("Hi"), assistant("Hello"), user("More")).first == stored("Hi")
    assert conversation(picture("a")).first == stored(Media.of({"messages": [picture("a")]}).tags[0])
    assert next(digests(Request(body={}, kind="completion"), "a" * 300)) == stored("a" * 256)
