"""Exports an OpenTelemetry span for each request, by the semantic conventions for generative AI. It holds no text.

plugins:
  tracing: {path: ./tracing.py, endpoint: "http://localhost:4318/v1/traces"}

It needs `pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http`, and obeys the `OTEL_*` variables.
"""

import asyncio
import functools
from typing import Any

from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode

from warmslot.plugin import Call, Plugin, Record, Request, Settings, hook

OPERATIONS = {"chat": "chat", "completion": "text_completion", "pooling": "embeddings"}
SAMPLING = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")


class TracingSettings(Settings):
    endpoint: str | None = None
    service: str = "warmslot"


class Tracing(Plugin):
    settings: TracingSettings

    @functools.cached_property
    def provider(self) -> TracerProvider:
        """Each model has an instance too, but only the server's exports."""
        provider = TracerProvider(resource=Resource.create({"service.name": self.settings.service}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(self.settings.endpoint)))
        return provider

    @hook
    def call_ended(self, call: Call, record: Record, request: Request | None) -> None:
        if call.http.method != "POST":
            return  # Health checks and the status page.
        attributes: dict[str, Any] = {"url.path": call.http.path, "http.response.status_code": record.status}
        name = "POST"
        if request:
            attributes |= generative_attributes(request, record)
            name = f"{OPERATIONS[request.kind]} {record.model}"
        parent = propagate.extract(call.http.headers)
        started = int(record.started * 1e9)
        tracer = self.provider.get_tracer("warmslot")
        span = tracer.start_span(name, parent, SpanKind.CLIENT, attributes, start_time=started)
        if record.error:
            span.set_attribute("error.type", record.error)
            span.set_status(StatusCode.ERROR)
        span.end(started + int(record.total_seconds * 1e9))

    @hook
    async def teardown(self) -> None:
        if "provider" in vars(self):
            await asyncio.to_thread(self.provider.shutdown)  # It sends the last spans.


def generative_attributes(request: Request, record: Record) -> dict[str, Any]:
    attributes = {
        "operation.name": OPERATIONS[request.kind],
        "provider.name": "llama.cpp",
        "request.model": request.requested_model or record.model,
        "request.max_tokens": request.max_tokens,
        **{f"request.{name}": request.body.get(name) for name in SAMPLING},
        "response.id": record.id,
        "response.model": record.model,
        "response.finish_reasons": record.finish_reason and [record.finish_reason],
        "response.time_to_first_chunk": record.first_token_seconds,
        "usage.input_tokens": record.prompt_tokens,
        "usage.cache_read.input_tokens": record.cached_tokens,
        "usage.output_tokens": record.generated_tokens,
    }
    return {f"gen_ai.{name}": value for name, value in attributes.items() if value is not None}
