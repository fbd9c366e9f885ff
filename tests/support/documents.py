"""Files to attach."""

import base64


def picture(width, height):
    """What draws a grey picture of this size, on a page of 600 by 200."""
    return f"q {width} 0 0 {height} 0 0 cm BI /W 1/H 1/BPC 8/CS/G/F/AHx ID 80> EI Q"


def pdf(*pages, annotations=(), catalog=""):
    """A page is a line of text, or that and what else is drawn. Readers rebuild the table of objects that it lacks.

    The `annotations`, each the entries of a dictionary, are on every page.
    """
    first = 4 + len(annotations)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    marks = " ".join(f"{number} 0 R" for number in range(4, first))
    form = f"/AcroForm<</Fields[{marks}]>>" if "/Widget" in str(annotations) else ""
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{form}{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        *(f"<</Type/Annot{entries}>>" for entries in annotations),
    ]
    for content in pages:
        text, *others = [content] if isinstance(content, str) else content
        drawn = " ".join([*others, f"BT /F 12 Tf 20 100 Td ({text}) Tj ET"])
        page = f"/Type/Page/Parent 2 0 R/MediaBox[0 0 600 200]/Resources<</Font<</F 3 0 R>>>>/Annots[{marks}]"
        objects += [
            f"<<{page}/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{one}\nendobj\n" for number, one in enumerate(objects, start=1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


def data_url(content, kind="application/octet-stream"):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def attached(content, **fields):
    return {"type": "file", "file": {"file_data": data_url(content), **fields}}
