"""How results look in a notebook."""

import html
from collections.abc import Mapping


def html_table(title: str, lines: Mapping[str, str]) -> str:
    left = 'style="text-align: left"'  # Jupyter aligns cells to the right.
    rows = "".join(
        f"<tr><th {left}>{name}</th><td {left}>{html.escape(value)}</td></tr>"
        for name, value in lines.items()
    )
    head = f'<tr><th colspan="2" {left}>{html.escape(title)}</th></tr>'
    return f"<table><thead>{head}</thead><tbody>{rows}</tbody></table>"
