"""Appends a line of JSON to a file for each call that is refused or may change something.

plugins:
  audit: {file: ./audit.jsonl}
"""

import json

from warmslot.plugin import Call, ConfigPath, Plugin, Record, Settings, hook

FIELDS = ("started", "id", "caller", "scope", "model", "status", "prompt_tokens", "generated_tokens")


class AuditSettings(Settings):
    file: ConfigPath


class Audit(Plugin):
    settings: AuditSettings

    @hook
    def call_ended(self, call: Call, record: Record) -> None:
        if call.http.method in ("GET", "HEAD") and record.status not in (401, 403):
            return
        line = {"path": call.http.path[:100]} | {name: getattr(record, name) for name in FIELDS}
        with self.settings.file.open("a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)
