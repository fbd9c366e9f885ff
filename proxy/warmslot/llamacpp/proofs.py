"""What the self-test's proofs share: what a request showed, and how a proof fails."""

from dataclasses import dataclass, field

from warmslot.llamacpp.views import Progress
from warmslot.plugin import JSON

TEXT = "The harbour froze early that year, and 17 ships lay waiting for the thaw. Nobody kept count. "


class DisprovedError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise DisprovedError(otherwise)


@dataclass
class Outcome:
    content: str = ""
    generated: int = 0
    progress: list[Progress] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    timings: Progress | None = None

    @property
    def counts(self) -> Progress:
        if counts := self.timings or next(reversed(self.progress), None):
            return counts
        raise DisprovedError("the server does not say how many tokens it reused")

    def read(self, event: JSON) -> bool:
        self.content += event.get("content", "")
        self.generated = event.get("tokens_predicted", self.generated)
        self.progress += filter(None, [Progress.of(event.get("prompt_progress"))])
        self.timings = Progress.of_timings(event.get("timings")) or self.timings
        for step in event.get("completion_probabilities", ()):
            self.logprobs += [top["logprob"] for top in step["top_logprobs"]]
        return False

    def gap_to(self, other: "Outcome") -> float:
        pairs = zip(self.logprobs, other.logprobs, strict=False)
        return max((abs(ours - theirs) for ours, theirs in pairs), default=0.0)
