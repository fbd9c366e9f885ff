"""With `TEST_BUILD=7423`, the tests that need more than that build has are expected to fail."""

import pytest

from tests.support import models

LACKING_IN_7423 = {
    "It parses calls and reasoning only for templates that it knows, which the tests' own are not.": [
        "test_a_named_tool_is_the_one_called",
        "test_a_reasoning_loop_is_closed",
        "test_a_call_that_is_cut_off",
        "test_a_loop_in_a_calls_arguments",
        "test_a_tool_round_trip_keeps_every_token",
        "test_a_cut_call_ends_in_max_tokens",
        "test_hosted_tools_are_reported",
        "test_a_call_comes_back_as_it_was_generated",
        "test_exact_text_is_parsed_as_on_the_unwrapped_server[call]",
        "test_exact_text_is_parsed_as_on_the_unwrapped_server[required call]",
        "test_previous_response_id_continues",
        "test_namespaces_and_custom_tools",
        "test_input_tokens_are_counted",
        "test_a_chat_tool_round_trip",
    ],
    "It refuses an assistant prefill while thinking is on.": [
        "test_exact_text_is_parsed_as_on_the_unwrapped_server[prefill]",
        "test_a_prefilled_reply_is_recognised_whole",
    ],
    "With a projector it keeps no evicted conversation.": [
        "test_models_without_full_snapshots_stay_warm_too[projector",
        "test_each_picture_is_encoded_once_in_whatever_order_it_is_asked_about[in-the-servers-own-caches]",
        "test_embeddings_on_a_chat_model_cost_its_conversations_nothing[no-snapshots]",
    ],
    "By itself too, it fails a tiled picture in this context, and scores a warm prompt otherwise than a cold one.": [
        "test_old_pictures_are_trimmed_in_time",
        "test_pictures_under_the_same_words_are_not_confused",
    ],
    "Its chat page is one gzipped file.": ["test_the_chat_page_is_served"],
}


def pytest_collection_modifyitems(items):
    for reason, names in LACKING_IN_7423.items() if models.BUILD == "7423" else ():
        for item in items:
            if item.name.startswith(tuple(names)):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
