"""The report as one HTML page, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape

from verl_brorl.analysis.sections import Plot, Section
from verl_brorl.analysis.style import COLOURS
from verl_brorl.analysis.table import Table

_SVG_URL = "data:image/svg+xml;base64,"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2937; background: white;
       max-width: 1200px; margin: 0 auto; padding: 1rem 1.5rem 3rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem }
h2 { font-size: 1.1rem; margin: 1.8rem 0 .5rem; padding-top: 1rem; border-top: 1px solid #e5e7eb }
p { margin: .3rem 0; color: #4b5563; font-size: .9rem }
.scroll { overflow-x: auto; margin-bottom: .6rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .75rem; text-align: right; white-space: nowrap }
th { border-bottom: 1px solid #9ca3af; font-size: .85rem }
tbody tr:nth-child(even) { background: #f3f4f6 }
.name { text-align: left }
.legend span { margin-right: 1.2rem; color: #1f2937 }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)); gap: 1rem }
figure { margin: .6rem 0 0; min-width: 0; break-inside: avoid }
figcaption { font-weight: 600; font-size: .9rem; text-align: center }
img { width: 100% }
"""


def render_page(names: Sequence[str], tables: Sequence[Table], sections: Sequence[Section]) -> str:
    legend = " ".join(
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in zip(names, COLOURS, strict=False)
    )
    title = escape(f"Report on {', '.join(names)}")
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{title}</h1>",
            *map(_table, tables),
            *(_section(section, legend) for section in sections),
            "</body>\n</html>\n",
        ]
    )


def _table(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        names = [f'<{tag} class="name">{escape(cell)}</{tag}>' for cell in cells[: table.text_columns]]
        figures = [f"<{tag}>{escape(cell)}</{tag}>" for cell in cells[table.text_columns :]]
        return f"<tr>{''.join(names + figures)}</tr>"

    body = "\n".join(row("td", cells) for cells in table.rows)
    grid = f'<div class="scroll"><table><thead>{row("th", table.header)}</thead><tbody>{body}</tbody></table></div>'
    notes = "".join(f"<p>{escape(note)}</p>" for note in table.notes)
    return f"<h2>{escape(table.title)}</h2>\n{grid if table.rows else ''}{notes}"


def _section(section: Section, legend: str) -> str:
    rows = "\n".join(f'<div class="plots">{"".join(map(_figure, row))}</div>' for row in section.rows if row)
    heading = f"<h2>{escape(section.title)}</h2>\n<p>{escape(section.explanation)}</p>"
    return f'{heading}\n<p class="legend">{legend}</p>\n{rows}'


def _figure(plot: Plot) -> str:
    caption, image = escape(plot[0]), b64encode(plot[1]).decode()
    return f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{_SVG_URL}{image}"></figure>\n'
