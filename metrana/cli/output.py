"""Frames as a table, CSV or JSON on standard output."""

import json
import math
import sys
from datetime import datetime

import click
import numpy as np
import pandas as pd
from tabulate import tabulate

from metrana.cli.terminal import harmless
from metrana.transfer import safe_csv


def print_frame(frame: pd.DataFrame, output_format: str) -> None:
    """Print the named index levels and the columns. Notes go to standard error."""
    levels = [level for level, name in enumerate(frame.index.names) if name is not None]
    header = _distinct([*(frame.index.names[level] for level in levels), *frame.columns])
    columns = [*(frame.index.get_level_values(level) for level in levels), *(column for _, column in frame.items())]
    rows = list(zip(*([_plain(cell) for cell in column] for column in columns), strict=True))
    if output_format == "json":
        _print_json(header, rows)
    elif output_format == "csv":
        _print_csv(header, rows)
    else:
        _print_table(header, rows)
    if not rows and output_format == "table":
        click.echo("No rows.", err=True)
    if len(rows) < (total := frame.attrs.get("total_count", 0)):
        click.echo(f"{len(rows):,} of {total:,} rows. --limit and --skip give the others.", err=True)


def _distinct(names: list[object]) -> list[str]:
    """An attribute can be named like another column, and a JSON object has room for only one of them."""
    distinct: list[str] = []
    for name in map(str, names):
        while name in distinct:
            name += "_"
        distinct.append(name)
    return distinct


def _plain(cell: object) -> object:
    if isinstance(cell, set | frozenset | list | tuple):
        return sorted(cell)
    if pd.isna(cell):
        return None
    if isinstance(cell, pd.Interval):
        return str(cell)
    return cell.item() if isinstance(cell, np.generic) else cell


def _print_json(header: list[str], rows: list[tuple[object, ...]]) -> None:
    def encodable(cell: object) -> object:
        if isinstance(cell, float) and math.isinf(cell):
            return json.dumps(cell)  # as text, since JSON has no such number
        return cell.isoformat() if isinstance(cell, datetime) else cell

    records = (json.dumps(dict(zip(header, map(encodable, row), strict=True))) for row in rows)
    click.echo("[" + ",\n ".join(records) + "]")


def _print_csv(header: list[str], rows: list[tuple[object, ...]]) -> None:
    on_terminal = sys.stdout.isatty()

    def written(cell: object) -> object:
        if isinstance(cell, list):
            cell = json.dumps(cell, ensure_ascii=False)
        if isinstance(cell, datetime):
            return cell.isoformat()
        return harmless(cell) if on_terminal and isinstance(cell, str) else cell

    # Not click.echo, which would strip what looks like a colour code from a name.
    safe_csv.write_rows(sys.stdout, ([written(cell) for cell in row] for row in [header, *rows]))
    sys.stdout.flush()


def _print_table(header: list[str], rows: list[tuple[object, ...]]) -> None:
    is_numeric = [any(type(cell) in (int, float) for cell in column) for column in zip(header, *rows, strict=True)]
    texts = [[harmless(_shown(cell)) for cell in row] for row in [header, *rows]]
    alignments = ["right" if numeric else "left" for numeric in is_numeric]
    click.echo(tabulate(texts, tablefmt="plain", colalign=alignments, disable_numparse=True))


def _shown(cell: object) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, float):
        return f"{cell:.0f}" if 1e6 <= abs(cell) < 1e15 else f"{cell:.6g}"
    if isinstance(cell, datetime):
        # Local time is undefined near the ends of the calendar, and on some systems before 1970.
        local = datetime.fromtimestamp(cell.timestamp()) if 1970 < cell.year < 3000 else cell
        return local.isoformat(" ", "seconds")
    return ", ".join(cell) if isinstance(cell, list) else str(cell)
