"""The stricter rules, which apply to reasoning."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.support.talk import prose
from warmslot_plugins.loop_guard.detector import ReasoningDetector

LEAD = prose("lead", 300) + ".\n"
PARAGRAPH = prose("paragraph", 700) + ".\n\n"
CHORUS = prose("chorus", 200) + "\n\n"


def first_alarm(pieces):
    detector = ReasoningDetector()
    return next(((count, loop) for count, piece in enumerate(pieces, 1) if (loop := detector.feed(piece))), None)


@pytest.mark.parametrize(
    ("loop", "kind", "within"),
    [
        ([" the"] * 2000, "repetition", 500),
        (["0"] * 2000, "repetition", 500),
        (["!"] * 2000, "repetition", 500),
        ("Maybe six. Let me recheck. " * 400, "repetition", 500),
        ("我不知道。" * 400, "repetition", 500),
        ("The answer is 42. " * 400, "repetition", 500),
        ((prose("sentence", 130) + ". ") * 20, "repetition", 500),
        (PARAGRAPH * 6, "repetition", 4 * 703),
        ("".join(f"Step {n}: check it again.\n" for n in range(1, 900)), "counter", 1000),
        ("".join(f'{{"id": {n}, "page": {2 * n}}}, ' for n in range(900)), "counter", 1000),
        ("".join(f"Turn {n}. {CHORUS}" for n in range(30)), "counter", 1000),
        ("".join(f"Turn {n}. {PARAGRAPH}" for n in range(8)), "counter", 4 * 708),
        ("0, " * 5000, "repetition", 4100),
    ],
    ids=range(13),
)
def test_a_loop_is_found_soon_after_its_start(tokens_of, loop, kind, within):
    lead = tokens_of(LEAD)
    count, found = first_alarm(lead + (tokens_of(loop) if isinstance(loop, str) else loop))
    assert found == kind
    assert 0 < count - len(lead) <= within


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"Chapter {n} {prose(n, 2)} {'. ' * 60}{7 * n}\n" for n in range(40)),
        "".join(f"{prose(n, 5)}\n{'-' * 200}\n" for n in range(40)),
        "".join(f"| row {n} | {n + 1} | yes |\n" for n in range(400)),
        "".join(f"{n}. {prose(n, 4)}\n" for n in range(400)),
        ", ".join(map(str, range(2000))),
        "".join(f"7 x {n} = {7 * n}\n" for n in range(400)),
        "[" + ", ".join(["0"] * 30) + "],\n" + "".join(f"{[0] * 30},\n" for _ in range(30)),
        "".join(f"{[float(row == column) for column in range(40)]},\n" for row in range(40)),
        "".join(f"    values[{n}] = compute({n});\n" for n in range(400)),
        "".join(f"{prose(n, 60)}\n\n{CHORUS}" for n in range(8)) + CHORUS * 2,
    ],
    ids=["leaders", "rules", "table", "list", "counting", "times", "zeros", "identity", "code", "refrain"],
)
def test_regular_text_is_left_whole(tokens_of, text):
    assert first_alarm(tokens_of(text)) is None


def test_no_false_alarm_on_installed_packages(tokens_of):
    packages = Path(pytest.__file__).parents[1]
    shares = {".py": 120, ".pyi": 20, ".rst": 30, ".md": 20, ".txt": 20, ".csv": 10, ".json": 10, ".h": 10, "": 20}
    files = {suffix: [] for suffix in shares}
    for path in sorted(packages.rglob("*")):
        if path.suffix in shares and path.is_file() and 4000 < path.stat().st_size < 500_000:
            files[path.suffix].append(path)
    texts = {}
    for suffix, share in shares.items():
        for path in random.Random(0).sample(files[suffix], min(share, len(files[suffix]))):
            if "\0" not in (text := path.read_text(errors="replace")[:16_000]):
                texts[path] = text
    assert len(texts) >= 150
    assert {str(path): alarm for path, text in texts.items() if (alarm := first_alarm(tokens_of(text)))} == {}


@given(st.lists(st.text("abc é.", min_size=1, max_size=6), min_size=1, max_size=100), st.integers(0, 200))
def test_any_short_cycle_of_tokens_is_found(tokens_of, cycle, lead):
    count, _ = first_alarm(tokens_of(LEAD)[:lead] + cycle * (600 // len(cycle) + 1))
    assert count <= lead + 500
