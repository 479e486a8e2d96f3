import csv
import io
import re
import subprocess
import sys

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from metrana.transfer import safe_csv


def test_text_is_guarded_and_numbers_stay_numbers():
    cells = ["=1+1", "-5", "@x", "\tx", "a;=b", "'tis", 'a,"b"', -5, np.float64(-0.1), np.int64(-2), True, None, pd.NA]
    expected = '\'=1+1,\'-5,\'@x,"\'\tx","a;\'=b",\'tis,"a,""b""",-5,-0.1,-2,True,,\n'
    assert safe_csv.format_row(cells) == expected


def test_a_header_is_guarded_too():
    stream = io.StringIO()
    safe_csv.write_rows(stream, [["=name", "value"], ["+a", -1.5]])
    assert stream.getvalue() == "'=name,value\n'+a,-1.5\n"


@settings(max_examples=400)
@given(st.text("=+-@'\" ;,\t\r\na\uff1d", max_size=7))
def test_any_text_comes_back_and_starts_no_formula_under_any_separator(text):
    line = safe_csv.format_row(["x", text])
    [[_, cell]] = csv.reader(io.StringIO(line, newline=""))
    assert safe_csv.unguard(cell) == text
    for separator in ",;\t":
        for row in csv.reader(io.StringIO(line, newline=""), delimiter=separator):
            assert not any(re.match(" *[-=+@\uff1d]", cell) for cell in row)


def test_importing_it_loads_no_heavy_library():
    code = "import sys, metrana.transfer.safe_csv; assert not {'pandas', 'pyarrow', 'tqdm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
