"""The options in the vendors' SDKs that have no effect here, and so are listed in `warmslot.ignored`.

Labels, such as `user` and `metadata`, and hints on caching are not among them: they change no reply.
"""

from warmslot.api.dialects.ignored import Options

_OPENAI: Options = {
    "moderation": (),
    "service_tier": ("auto", "default"),
}

CHAT: Options = {
    **_OPENAI,
    "audio": (),
    "messages[].audio": (),
    "messages[].content[].image_url.detail": ("auto",),
    "modalities[]": ("text",),
    "prediction": (),
    "response_format.json_schema.description": (),
    "store": (),
    "verbosity": ("medium",),
    "web_search_options": (),
}

RESPONSES: Options = {
    **_OPENAI,
    **{
        f"{tools}.{option}": (["direct"],)
        for tools in ("tools[]", "tools[].tools[]", "input[].tools[]", "input[].tools[].tools[]")
        for option in ("allowed_callers", "async", "output_schema")
    },
    "access_programs": (),
    "background": (),
    "background_options": (),
    "context_management": (),
    "image": (),
    "include[]": ("message.output_text.logprobs",),
    "input[].content[].detail": ("auto",),
    "input[].output[].detail": ("auto",),
    "max_tool_calls": (),
    "personality": (),
    "reasoning.context": ("auto",),
    "reasoning.experimental": (),
    "reasoning.mode": ("standard",),
    "storage_routing": (),
    "text.format.description": (),
    "text.verbosity": ("medium",),
    "truncation": ("disabled",),
}

MESSAGES: Options = {
    **{
        f"{blocks}.{option}": ()
        for blocks in ("messages[].content[]", "messages[].content[].content[]")
        for option in ("citations.enabled", "transformations", "source.content[].transformations")
    },
    **{
        f"{tool}.{option}": (["direct"],)
        for tool in ("tools[]", "messages[].content[].tool.definition")
        for option in ("allowed_callers", "input_examples")
    },
    "billing_policy": (),
    "compaction": (),
    "container": (),
    "context_management": (),
    "diagnostics": (),
    "fallback_credit_token": (),
    "fallbacks": (),
    "inference_geo": (),
    "mcp_servers": (),
    "messages[].clear_at": ("never",),
    "messages[].content[].status": ("completed", "failed"),
    "messages[].content[].tool.definition.defer_loading": (),
    "messages[].content[].tool_changes": (),
    "messages[].content[].toolset_name": (),
    "messages[].output_config": (),
    "output_config.task_budget": (),
    "resumption.type": ("disabled",),
    "server_timeout_minutes": (),
    "service_tier": ("auto", "standard_only"),
    "speed": ("standard",),
    "thinking.block_binding": (),
    "thinking.display": ("summarized",),
    "thread": (),
}
