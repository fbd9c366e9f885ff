import pytest

from warmslot.observability.quoting import without_text
from warmslot.plugin import Record


@pytest.mark.parametrize(
    ("code", "message", "shown"),
    [
        ("queue_full", "The queue of model `chat` is full.", None),
        ("invalid_value", "`messages[2].role` must be 'user' or 'tool'.", None),
        ("invalid_value", "`stop` has too many items: the limit is 64.", None),
        (
            "invalid_value",
            "`tools[1]` gives a second tool the name 'zq'.",
            "`tools[1]` gives a second tool the name ...",
        ),
        ("invalid_value", "`grammar` is not valid: zq is undefined.", "`grammar` is not valid..."),
        ("invalid_value", "`tools[0].function.parameters.zq` is empty.", "`tools[0].function.parameters...` is empty."),
        ("invalid_value", "zq is forbidden", "..."),
        ("server_error", "Failed to parse input: zq", "..."),
    ],
)
def test_a_message_keeps_only_words_of_our_own(code, message, shown):
    record = Record(id="", model="", scope="", started=0, error=code, message=message)
    assert without_text(record).message == (shown or message)
