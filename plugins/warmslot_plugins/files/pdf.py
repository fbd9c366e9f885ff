"""Writes the text of the PDF on standard input, stopping once it is longer than the first argument.

It runs as a process of its own, as a crafted PDF can take any amount of time and memory.
"""

import resource
import sys

import pypdfium2  # type: ignore[import-untyped]

MAX_MEMORY = 2 * 1024**3


def main(max_characters: int) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    pages: list[str] = []
    length = 0
    for number, page in enumerate(pypdfium2.PdfDocument(sys.stdin.buffer.read()), start=1):
        if text := page.get_textpage().get_text_bounded().replace("\r\n", "\n").strip():
            pages.append(f"[Page {number}]\n{text[:max_characters]}")
            length += len(pages[-1])
        page.close()
        if length > max_characters:
            break
    sys.stdout.buffer.write("\n\n".join(pages).encode(errors="replace"))


if __name__ == "__main__":
    main(int(sys.argv[1]))
