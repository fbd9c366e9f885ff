"""The example that exports OpenTelemetry spans."""

from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tests.support.collector import attributes_of, collector
from tests.support.examples import example, holding_only, on_and_off
from warmslot.testing import Harness

TRACE = "0af7651916cd43dd8448eb211c80319c"


@on_and_off
def test_a_chat_and_a_refused_call_each_give_a_span_with_no_text(is_on):
    with collector() as (endpoint, spans):
        harness = Harness([], config={"plugins": example("tracing", is_on, endpoint=endpoint)})
        parent = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
        record = harness.chat("Pineapple?", "Pineapple indeed", headers=parent, temperature=0.5, max_tokens=9).record
        harness.post("/v1/messages", b"{")
        harness.get("/health")
        harness.close()
    with holding_only(is_on):
        assert [span.name for span in spans] == ["chat chat", "POST"]
        chat, refused = map(attributes_of, spans)
        expected = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.temperature": 0.5,
            "gen_ai.request.max_tokens": 9,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.generated_tokens,
        }
        assert {name: chat[name] for name in expected} == expected
        conventions = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI")}
        assert {name for name in chat if name.startswith("gen_ai")} <= conventions
        assert (spans[0].trace_id.hex(), "Pineapple" in str(spans)) == (TRACE, False)
        assert (refused["http.response.status_code"], "error.type" in refused) == (400, True)
