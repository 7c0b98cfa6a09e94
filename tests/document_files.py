"""Small PDF and Word files, written from their formats' specifications."""

import zipfile
import zlib

# Letters of a test font, in the order of their codes from "A". The ligature of lam and alef is one glyph.
ARABIC = ["س", "لا", "م", "ع", "ل", "ي", "ك"]
_MAPPED = " ".join(f"<{65 + n:02X}> <{text.encode('utf-16-be').hex()}>" for n, text in enumerate(ARABIC))
_TO_UNICODE = f"""/CIDInit /ProcSet findresource begin 12 dict begin begincmap /CMapName /Test def /CMapType 2 def
1 begincodespacerange <00> <FF> endcodespacerange {len(ARABIC) + 1} beginbfchar {_MAPPED} <20> <0020> endbfchar
endcmap CMapName currentdict /CMap defineresource pop end end"""
SCAN = "q 600 0 0 780 0 0 cm /Picture Do Q"
_WORD_NAMES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships" '
    'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
)
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
_WORD_TYPES = f"""<Types xmlns="{_PACKAGE}/content-types"><Default Extension="xml" ContentType="application/xml"/>
<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>
<Override PartName="/word/document.xml"
ContentType="application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"/></Types>"""
_WORD_PARTS = f"""<Relationships xmlns="{_PACKAGE}/relationships"><Relationship Id="r1" Target="word/document.xml"
Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"/></Relationships>"""


def page(*lines, font="Latin"):
    """What draws these lines on a page."""
    return f"BT /{font} 12 Tf 14 TL 72 720 Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET"


def _stream(data, entries=""):
    packed = zlib.compress(data.encode("cp1252"))
    return f"<< {entries} /Filter /FlateDecode /Length {len(packed)} >>\nstream\n".encode() + packed + b"\nendstream"


def write_pdf(path, pages, filled_in=None):
    """`pages` are drawing instructions. With `filled_in`, the first page has a form's field with that value."""
    font = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"
    resources = "<< /Font << /Latin 3 0 R /Arabic 4 0 R >> /XObject << /Picture 6 0 R >> >>"
    form = f"/AcroForm << /Fields [7 0 R] /DR {resources} /DA (/Latin 12 Tf) >>" if filled_in else ""
    kids = " ".join(f"{9 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        f"<< {font} >>",
        f"<< {font} /ToUnicode 5 0 R >>",
        _stream(_TO_UNICODE),
        _stream("x" * 4096, "/Subtype /Image /Width 64 /Height 64 /ColorSpace /DeviceGray /BitsPerComponent 8"),
        f"<< /Type /Annot /Subtype /Widget /FT /Tx /T (name) /V ({filled_in}) /F 4 /P 9 0 R /Rect [72 600 272 620] "
        "/AP << /N 8 0 R >> >>",
        _stream(
            f"BT /Latin 12 Tf 2 5 Td ({filled_in}) Tj ET", f"/Subtype /Form /BBox [0 0 200 20] /Resources {resources}"
        ),
    ]
    for number, drawn in enumerate(pages):
        field = "/Annots [7 0 R]" if filled_in and number == 0 else ""
        content = f"/Contents {10 + 2 * number} 0 R /Resources {resources}"
        objects += [f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] {content} {field} >>", _stream(drawn)]
    data = b"%PDF-1.5\n"
    places = []
    for number, body in enumerate(objects, 1):
        places.append(len(data))
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body.encode() if isinstance(body, str) else body)
    table = "".join(f"{place:010d} 00000 n \n" for place in places)
    size = len(objects) + 1
    ending = f"xref\n0 {size}\n0000000000 65535 f \n{table}trailer\n<< /Size {size} /Root 1 0 R >>\n"
    path.write_bytes(data + f"{ending}startxref\n{len(data)}\n%%EOF\n".encode())


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text.replace("&", "&amp;")}</w:t></w:r>'


def write_word(path, paragraphs):
    """Each paragraph is the XML of its runs."""
    body = "".join(f"<w:p>{runs}</w:p>" for runs in paragraphs)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("[Content_Types].xml", _WORD_TYPES)
        archive.writestr("_rels/.rels", _WORD_PARTS)
        archive.writestr("word/document.xml", f"<w:document {_WORD_NAMES}><w:body>{body}</w:body></w:document>")
