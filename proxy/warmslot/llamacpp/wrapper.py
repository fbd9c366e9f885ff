"""A wrapper around a chat template that lets Warmslot supply the prompt's exact text.

The server works out its tool grammar and reasoning parser from trial renderings, which set no variables
and so meet the real template. It finds the generation prompt by rendering with and without one, which is
why there are two variables.
"""

HISTORY = "warmslot_history"
OPENING = "warmslot_opening"


def wrap(template: str) -> str:
    # Jinja drops a source's last newline, and would trim around our tags: the body must render as it did.
    body = template.replace("\r\n", "\n").removesuffix("\n")
    return (
        f"{{% if {HISTORY} is defined %}}{{{{ {HISTORY} }}}}"
        f"{{% if add_generation_prompt %}}{{{{ {OPENING} }}}}{{% endif %}}"
        f'{{% else %}}\n{body}{{{{ "" }}}}{{% endif %}}'
    )
