"""Appends a line of JSON to a file for each request.

plugins:
  audit: {file: ./audit.jsonl}
"""

import json

from warmslot.plugin import ConfigPath, Plugin, Record, Settings, hook

FIELDS = ("started", "id", "scope", "model", "status", "prompt_tokens", "generated_tokens")


class AuditSettings(Settings):
    file: ConfigPath


class Audit(Plugin):
    settings: AuditSettings

    @hook
    def request_ended(self, record: Record) -> None:
        with self.settings.file.open("a", encoding="utf-8") as file:
            print(json.dumps({name: getattr(record, name) for name in FIELDS}), file=file)
