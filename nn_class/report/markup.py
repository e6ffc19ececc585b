"""HTML elements and the report's style sheet. All content that is not `Html` is escaped."""

import base64
from collections.abc import Iterable
from html import escape

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; background: #f3f5f7; margin: 0 }
main { max-width: 1120px; margin: auto; padding: 20px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 17px; margin: 0 }
h3 { font-size: 15px; margin: 0 0 4px }
p { margin: 4px 0 10px; color: #55606d }
section, .figure { background: #fff; border: 1px solid #dde2e8; border-radius: 8px;
  padding: 14px 18px; min-width: 0; break-inside: avoid }
section, .figures, .note { margin-top: 14px }
.pair, .figures, .classes { display: grid; gap: 0 14px }
.pair { grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
.figures { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 14px }
.classes { grid-template-columns: repeat(auto-fill, minmax(185px, 1fr)); gap: 14px 24px }
.figure { padding: 10px 18px; color: #55606d }
.figure b { display: block; font-size: 24px; color: #1c2530 }
.note { background: #fff6dd; border: 1px solid #ecd58f; border-radius: 8px; padding: 8px 18px;
  color: inherit }
img { display: block; width: 100%; max-width: 560px }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
th, td { padding: 4px 12px; text-align: right; border-bottom: 1px solid #e6e9ed }
td { white-space: nowrap } th { font-weight: 600; max-width: 11em } .left { text-align: left }
.dim { color: #7a8491 }
.bar { display: flex; justify-content: space-between; gap: 8px; padding: 1px 6px; margin-top: 2px;
  font-size: 14px } .bar span:last-child { white-space: nowrap }
.key { margin-right: 12px; display: inline-block }
* { print-color-adjust: exact }
"""
# Blocks scripts and network requests even if some content is not escaped.
_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """A string that is already markup."""


def make_tag(selector: str, *children: object, style: str = "") -> Html:
    """Return the element `selector` ("name" or "name.class") with `children` and CSS `style`."""
    name, _, css_class = selector.partition(".")
    pairs = (("class", css_class), ("style", style))
    attributes = "".join(f' {key}="{escape(value)}"' for key, value in pairs if value)
    contents = (child if isinstance(child, Html) else escape(str(child)) for child in children)
    return Html(f"<{name}{attributes}>{''.join(contents)}</{name}>")


def make_table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Html:
    """Return a table of `header` and `rows`. A cell of type `Html` must be a complete element."""

    def make_row(name: str, cells: Iterable[object]) -> Html:
        elements = (
            cell if isinstance(cell, Html) else make_tag(name if column else f"{name}.left", cell)
            for column, cell in enumerate(cells)
        )
        return Html(make_tag("tr", *elements) + "\n")

    table = make_tag("table", make_row("th", header), *(make_row("td", row) for row in rows))
    return make_tag("div.wide", table)


def make_section(title: str, caption: str, *content: object) -> Html:
    """Return a section with the heading `title`, the paragraph `caption` and then `content`."""
    return Html(make_tag("section", make_tag("h2", title), make_tag("p", caption), *content) + "\n")


def make_image(svg: bytes, alt_text: str) -> Html:
    """Return an image element that embeds `svg`, with the description `alt_text`."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return Html(f'<img alt="{escape(alt_text)}" src="{source}">')


def make_document(title: str, *content: object) -> str:
    """Return an HTML document with the given `title`, and `content` as its body."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{make_tag('title', title)}<style>{_STYLE}</style></head>\n"
        f"<body>{make_tag('main', *content)}</body></html>\n"
    )
