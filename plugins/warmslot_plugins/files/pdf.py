"""Writes what the PDF on standard input shows, as JSON. Its arguments are the most characters and the most scans.

It runs as a process of its own, as a crafted PDF can take any amount of time and memory.
"""

import base64
import ctypes
import io
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2  # type: ignore[import-untyped]
from pypdfium2 import raw

SCAN_PIXELS = 1_000_000
FIGURE_SHARE = 0.1
"""Pictures that cover less of a page are taken for logos."""
SCAN_SHARE = 0.5
STAMP_CHARACTERS = 200
"""A scan may have this much real text, such as a page number or a stamp."""
LABEL_WIDTH = 150
"""How far from a field its label is looked for, in points."""

_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD = 1 << 13
_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICES = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_MARKS = {raw.FPDF_ANNOT_STRIKEOUT: "Struck out", raw.FPDF_ANNOT_HIGHLIGHT: "Highlighted"}


class Page:
    def __init__(self, page: Any, form: Any) -> None:
        self._page = page
        self._form = form
        self._characters = page.get_textpage()
        self.text: str = self._characters.get_text_bounded().replace("\r\n", "\n").strip()

    def annotations(self) -> Iterator[str]:
        """A form's values and a reader's comments are no part of the page's own text."""
        for index in range(raw.FPDFPage_GetAnnotCount(self._page)):
            annotation = raw.FPDFPage_GetAnnot(self._page, index)
            if not raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
                yield from self._describe(annotation)
            raw.FPDFPage_CloseAnnot(annotation)

    def picture_share(self) -> float:
        """A page with no text at all is one picture, if anything is drawn on it."""
        if not self.text:
            return float(any(self._page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH])))
        area = 0.0
        for image in self._page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
            left, bottom, right, top = _bounds_on_page(image)
            area += (right - left) * (top - bottom)
        return area / float(math.prod(self._page.get_size()))

    def as_image(self) -> str:
        scale = math.sqrt(SCAN_PIXELS / math.prod(self._page.get_size()))
        file = io.BytesIO()
        self._page.render(scale).to_pil().convert("RGB").save(file, "JPEG", quality=90)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

    def _describe(self, annotation: Any) -> Iterator[str]:
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        box = raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(annotation, box)
        if kind == raw.FPDF_ANNOT_WIDGET:
            yield from self._field(annotation, box)
            return
        if kind in _MARKS:
            yield f"[{_MARKS[kind]}: {self._words(box.left, box.right, box)}]"
        comment = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        if comment and kind != raw.FPDF_ANNOT_POPUP:  # A popup repeats its parent's comment.
            yield f"[Comment: {comment}]"

    def _field(self, annotation: Any, box: Any) -> Iterator[str]:
        kind = raw.FPDFAnnot_GetFormFieldType(self._form, annotation)
        flags = raw.FPDFAnnot_GetFormFieldFlags(self._form, annotation)
        if kind == raw.FPDF_FORMFIELD_PUSHBUTTON or (kind == raw.FPDF_FORMFIELD_TEXTFIELD and flags & _PASSWORD):
            return
        name = (
            _string(raw.FPDFAnnot_GetFormFieldAlternateName, self._form, annotation)
            or _string(raw.FPDFAnnot_GetFormFieldName, self._form, annotation)
            or _string(raw.FPDFAnnot_GetStringValue, annotation, b"T")
        )
        # Fields are often named `Text1`, so the words beside one tell more.
        before = self._words(box.left - LABEL_WIDTH, box.left, box)
        after = self._words(box.right, box.right + LABEL_WIDTH, box)
        label = (after or before) if kind in _BOXES else before
        if kind == raw.FPDF_FORMFIELD_RADIOBUTTON:
            name += " = " + _string(raw.FPDFAnnot_GetFormFieldExportValue, self._form, annotation)
        if label:
            name += f", beside {label.rstrip(':')}"
        yield f"[Field {name}: {self._value(annotation, kind)}]"

    def _value(self, annotation: Any, kind: int) -> str:
        form = self._form
        if kind in _BOXES:
            return "checked" if raw.FPDFAnnot_IsChecked(form, annotation) else "not checked"
        if kind in _CHOICES:
            options = range(raw.FPDFAnnot_GetOptionCount(form, annotation))
            chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, annotation, index)]
            if chosen:
                return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, index) for index in chosen)
        value = _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
        # A field that the document's form does not list has only a value of its own.
        return value or _string(raw.FPDFAnnot_GetStringValue, annotation, b"V")

    def _words(self, left: float, right: float, box: Any) -> str:
        return " ".join(self._characters.get_text_bounded(left, box.bottom, right, box.top).split())


def _bounds_on_page(image: Any) -> tuple[float, float, float, float]:
    """An image within a form object has bounds in that object's own space."""
    bounds: tuple[float, float, float, float] = image.get_bounds()
    container = image.container
    while container:
        bounds = container.get_matrix().on_rect(*bounds)
        container = container.container
    return bounds


def _string(getter: Callable[..., int], *arguments: object) -> str:
    """PDFium tells a string's size first, and then fills a buffer with UTF-16."""
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0").replace("\r\n", "\n").replace("\r", "\n").strip()


def read(document: Any, max_characters: int, max_scans: int) -> Iterator[dict[str, Any]]:
    """The pages that show anything, until their text is longer than wanted."""
    document.init_forms()
    length = scans = 0
    for number, source in enumerate(document, start=1):
        page = Page(source, document.formenv.raw if document.formenv else None)
        text = "\n".join(filter(None, [page.text, *page.annotations()]))[: max_characters + 1]
        share = page.picture_share()
        is_scan = share >= SCAN_SHARE and len(page.text) <= STAMP_CHARACTERS
        image = page.as_image() if is_scan and scans < max_scans else None
        if text or share >= FIGURE_SHARE:
            yield {"number": number, "text": text, "image": image, "has_pictures": share >= FIGURE_SHARE}
        source.close()
        scans += bool(image)
        length += len(text)
        if length > max_characters:
            break


def main(max_characters: int, max_scans: int) -> None:
    document = pypdfium2.PdfDocument(sys.stdin.buffer.read())
    pages = list(read(document, max_characters, max_scans))
    has_more = document.count_attachments() > 0 or document.get_formtype() == raw.FORMTYPE_XFA_FULL
    answer = json.dumps({"pages": pages, "has_more": has_more}, ensure_ascii=False)
    sys.stdout.buffer.write(answer.encode(errors="replace"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
