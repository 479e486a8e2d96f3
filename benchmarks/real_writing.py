"""Writing the steps and run-level points of real runs, against the first release."""

from benchmarks import real_shapes
from benchmarks.figures import print_table
from benchmarks.releases import WRITE_HEADINGS, write_rows
from benchmarks.setting import Setting

SECTION = "writing"


def run(setting: Setting) -> None:
    shapes = {
        "`wide`": real_shapes.wide,
        "`many`": real_shapes.many,
        "`sweep`, 2,000 metrics": real_shapes.sweep_metrics,
    }
    rows = (row for name, writing in shapes.items() for row in write_rows(setting, name, writing))
    print_table("Writing, in microseconds of CPU time and bytes a point", WRITE_HEADINGS, rows)
