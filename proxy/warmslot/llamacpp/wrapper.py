"""A wrapper around a chat template that lets Warmslot supply the prompt's exact text.

The server works out its tool grammar and reasoning parser from trial renderings, which set no variables
and so meet the real template. It finds the generation prompt by rendering with and without one, which is
why there are two variables.

A template that never reads `tools` gets a preface, which writes them into the first message. If it has no form for
calls either, the preface writes those and their results as text. The server's trials meet that as well, so it enforces
and parses such calls as it does any template's.
"""

import functools
import re

HISTORY = "warmslot_history"
OPENING = "warmslot_opening"

_READS_TOOLS = re.compile(r"""\{[{%](?:[^'"}]|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")*?(?<![\w.])tools\b""", re.DOTALL)
_TOOLS_PREFACE = r"""
{%- if tools -%}
  {%- set warmslot = namespace(messages=[], offer="", before="", after="", content="") -%}
  {%- set warmslot.offer = "You may call these tools:\n" -%}
  {%- for tool in tools -%}
    {%- set warmslot.offer = warmslot.offer + (tool.function | tojson) + "\n" -%}
  {%- endfor -%}
  {%- if WRITES_CALLS -%}
    {%- set warmslot.offer = warmslot.offer + 'To call one, write:\n<tool_call>\n' -%}
    {%- set warmslot.offer = warmslot.offer + '{"name": NAME, "arguments": OBJECT}\n</tool_call>\n' -%}
  {%- endif -%}
  {%- for message in messages -%}
    {%- set warmslot.before = warmslot.offer + "\n" if loop.first else "" -%}
    {%- set warmslot.after = "" -%}
    {%- if WRITES_CALLS and message.role == "tool" -%}
      {%- set warmslot.before = warmslot.before + "<tool_response>\n" -%}
      {%- set warmslot.after = "\n</tool_response>" -%}
    {%- endif -%}
    {%- for call in (message.tool_calls if WRITES_CALLS and message.tool_calls else []) -%}
      {%- set warmslot.after = warmslot.after + ("\n" if warmslot.after or message.content else "") -%}
      {%- set warmslot.after = warmslot.after + '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' -%}
      {%- set warmslot.after = warmslot.after + (call.function.arguments | tojson) + "}\n</tool_call>" -%}
    {%- endfor -%}
    {%- if warmslot.before or warmslot.after -%}
      {%- if message.content is string or message.content is none or message.content is undefined -%}
        {%- set warmslot.content = warmslot.before + (message.content or "") + warmslot.after -%}
        {%- set gap = "\n" -%}
      {%- else -%}
        {%- set warmslot.content = [{"type": "text", "text": warmslot.before}] + message.content -%}
        {%- set warmslot.content = warmslot.content + [{"type": "text", "text": warmslot.after}] -%}
        {%- set gap = [] -%}
      {%- endif -%}
      {%- if message.role == "tool" and not loop.first and messages[loop.index0 - 1].role == "tool" -%}
        {%- set warmslot.content = warmslot.messages[-1].content + gap + warmslot.content -%}
        {%- set warmslot.messages = warmslot.messages[:-1] -%}
      {%- endif -%}
      {%- set role = "user" if message.role == "tool" else message.role -%}
      {%- set warmslot.messages = warmslot.messages + [{"role": role, "content": warmslot.content}] -%}
    {%- else -%}
      {%- set warmslot.messages = warmslot.messages + [message] -%}
    {%- endif -%}
  {%- endfor -%}
  {%- set messages = warmslot.messages -%}
{%- endif %}
""".lstrip()


def wrap(template: str) -> str:
    # Jinja drops a source's last newline, and would trim around our tags: the body must render as it did.
    body = template.replace("\r\n", "\n").removesuffix("\n")
    preface = ""
    if adds_tools(template):
        preface = _TOOLS_PREFACE.replace("WRITES_CALLS", "false" if "tool_calls" in template else "true")
    return (
        f"{{% if {HISTORY} is defined %}}{{{{ {HISTORY} }}}}"
        f"{{% if add_generation_prompt %}}{{{{ {OPENING} }}}}{{% endif %}}"
        f'{{% else %}}\n{preface}{body}{{{{ "" }}}}{{% endif %}}'
    )


@functools.lru_cache(maxsize=64)
def adds_tools(template: str) -> bool:
    """Whether no tag of the template reads the variable `tools`."""
    return not _READS_TOOLS.search(template)
