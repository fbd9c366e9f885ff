"""A survey's findings, in words."""

from collections.abc import Iterator, Sequence

from warmslot.cli.template_check.check import Finding, Mode
from warmslot.cli.template_check.differences import Difference, Kind
from warmslot.cli.template_check.reference import Comparison

SHOWN_CHARS = 100


def report(findings: Sequence[Finding]) -> Iterator[str]:
    shown: set[Difference] = set()
    for finding in findings:
        yield finding.scenario.title
        yield from (f"  {line}" for line in (*_verdict(finding), *_compared(finding.comparison, shown)))
        shown.update(finding.comparison.differences)
    played = [finding for finding in findings if not finding.skipped]
    counts = {mode: sum(finding.excess[mode] == 0 for finding in played) for mode in Mode}
    yield ""
    yield (
        f"Of {len(played)} conversations, those that wait for their new turns only: {counts[Mode.BARE]} on a bare"
        f" server. With Warmslot, {counts[Mode.NO_PAUSE]} with no pause, {counts[Mode.PAUSE]} with a pause, and"
        f" {counts[Mode.KEEP]} with `keep_reasoning` and no pause."
    )
    yield _fidelity([finding.comparison for finding in findings])


def _fidelity(comparisons: Sequence[Comparison]) -> str:
    total = sum(bool(one.differences) or not one.refusal for one in comparisons)
    differing = sum(bool(one.differences) for one in comparisons)
    mattering = sum(one.matters for one in comparisons)
    if not differing:
        return f"In all {total} conversations that were compared, the server's prompts are those of transformers."
    return (
        f"In {differing} of {total} conversations, the server's prompts differ from those of transformers, on which"
        f" models are trained: {mattering} in a way that matters, and {differing - mattering} only in spacing."
    )


def _compared(comparison: Comparison, shown: set[Difference]) -> Iterator[str]:
    """A difference is spelled out where it first occurs."""
    if comparison.refusal:
        yield f"Not compared in full, as transformers refuses a turn: {comparison.refusal}"
    if not comparison.differences:
        return
    yield f"Differs from transformers{', and it matters' if comparison.matters else ' only in spacing'}:"
    for difference in comparison.differences:
        if difference not in shown:
            yield f"  {difference.kind.capitalize()}: {_spelled(difference)}"
    if repeated := dict.fromkeys(one.kind for one in comparison.differences if one in shown):
        yield f"  As above: {', '.join(repeated)}."


def _spelled(difference: Difference) -> str:
    if difference.kind is Kind.REFUSAL:
        return f"only transformers renders a turn. The server says: {difference.server}"
    place = f"after {difference.lead!r}" if difference.lead else "at the start"
    return f"{place}, transformers has {_quoted(difference.reference)}, and the server {_quoted(difference.server)}."


def _quoted(text: str) -> str:
    if len(text) > SHOWN_CHARS:
        return f"{text[:SHOWN_CHARS]!r} and {len(text) - SHOWN_CHARS} more characters"
    return repr(text) if text else "nothing"


def _verdict(finding: Finding) -> Iterator[str]:
    excess = finding.excess
    refusals = finding.refusals
    if finding.skipped:
        yield f"{'Not checked' if finding.may_apply else 'Does not apply'}: {finding.skipped.rstrip('.!')}."
        return
    if not any(tokens != 0 for tokens in excess.values()):
        yield "Keeps its prefix."
        return
    if refusal := refusals.get(Mode.BARE):
        yield f"A bare server refuses a later turn: {refusal}"
    elif excess[Mode.BARE]:
        causes = "; ".join(finding.drifts) or "text before the new turn changes"
        yield f"Breaks: {causes}. A bare server evaluates {excess[Mode.BARE]} bytes again."
    elif excess[Mode.BARE] == 0:
        yield "Keeps its prefix on a bare server."
    if wrong := [mode for mode in Mode if excess[mode] is None and mode not in refusals]:
        yield f"A reply did not come back as it was spoken ({', '.join(wrong)})."
    if ours := [cause for mode, cause in refusals.items() if mode is not Mode.BARE]:
        yield f"Warmslot refuses a later turn: {ours[0]}"
    elif not set(wrong) - {Mode.BARE}:
        yield f"Warmslot {'repairs the history, and ' * bool(refusal)}{_remedy(excess)}"


def _remedy(excess: dict[Mode, int | None]) -> str:
    if not (excess[Mode.NO_PAUSE] or excess[Mode.PAUSE]):
        return "keeps the text that the slot holds. No pause is needed."
    keep = "" if excess[Mode.KEEP] else " `keep_reasoning: true` needs no pause."
    if not excess[Mode.PAUSE]:
        return f"follows the template, and prefills the result between turns.{keep}"
    return f"follows the template. Even after a pause, {excess[Mode.PAUSE]} bytes are evaluated again.{keep}"
