"""Files as people save them give the same points as clean ones."""

from datetime import datetime

import pytest

from metrana import MetranaWarning
from metrana.transfer import Transferred, import_path
from tests.transfer.support import curve, env_points, refused, write

VALUES = [1234.5, -0.125, 3.0]
FILES = {
    "monitor.csv": '#{"t_start": 1700000000}\nr,l,t\n1234.5,10,0.5\n-0.125,20,1.5\n3,30,2.5\n',
    "points.csv": "env_id,episode,episode_reward\nm\u00e4ze,0,1234.5\nm\u00e4ze,1,-0.125\nm\u00e4ze,2,3\n",
}


def european(text):
    return text.replace(",", ";").replace(".", ",")


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


EDITS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "decimal comma": european,
    "decimal comma and tabs": lambda text: european(text).replace(";", "\t"),
    "quoted decimal comma": lambda text: each_line(
        lambda line: '"' + line.replace('"', '""').replace(";", '","') + '"'
    )(european(text)),
    "thousands points": lambda text: european(text).replace("1234", "1.234"),
    "thousands commas": lambda text: text.replace("1234.5", '"1,234.5"'),
    "typographic minus": lambda text: text.replace("-", "\u2212"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "letter case": lambda text: text.replace("r,l,t", "R,L,T").replace("env_id,episode,", "Env ID,EPISODE,"),
    "empty rows": each_line(lambda line: f"\n,,\n{line}\n  "),
    "title": lambda text: "Results, by episode\nEpisode,reward,and more\n\n" + text,
    "separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "spaces": each_line(lambda line: line.replace(",", ", ") + " "),
    "trailing separator": each_line(lambda line: line + ","),
    "header as a comment": lambda text: text.replace("r,l,t", "# r,l,t").replace("env_id", "# env_id"),
    "comment": lambda text: text + "# the end\n",
}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.filterwarnings("error::metrana.MetranaWarning")
@pytest.mark.parametrize("name", FILES)
def test_every_variant_holds_the_points_of_the_clean_file(database, tmp_path, name):
    path = write(tmp_path / name, FILES[name])
    import_path(path, store=database, run_name="run")
    assert env_points(database, "run", "episode_reward", columns=["value"]) == [(value,) for value in VALUES]

    # Points that differed in any bit would be refused as a rewritten file.
    variants = {title: edit(FILES[name]).encode() for title, edit in EDITS.items()}
    for title, data in {**variants, **{code: FILES[name].encode(code) for code in ENCODINGS}}.items():
        path.write_bytes(data)
        assert import_path(path, store=database, run_name="run") == [Transferred("run", 0)], title


@pytest.mark.parametrize("tail", ["2", "2,", "2,-", "2,0.", "\0\0\0\0"])
def test_a_cut_last_line_is_left_out_and_comes_in_once_it_is_whole(database, tmp_path, tail):
    rows = "step,loss\n0,0.123456\n1,0.234567\n"
    with pytest.warns(MetranaWarning, match=r"run\.csv, line 4: this last line is cut off"):
        import_path(write(tmp_path / "run.csv", rows + tail), store=database)
    assert curve(database, "run", "loss") == {0: 0.123456, 1: 0.234567}
    assert import_path(write(tmp_path / "run.csv", rows + "2,0.312345\n"), store=database) == [Transferred("run", 1)]


def test_a_whole_last_line_needs_no_line_end(database, tmp_path):
    with pytest.warns(MetranaWarning, match="line 3: this last line has no line end. It is kept"):
        import_path(write(tmp_path / "run.csv", "step,loss\n0,1.5\n1,2"), store=database)
    assert curve(database, "run", "loss") == {0: 1.5, 1: 2}


@pytest.mark.parametrize("above", [2, 6])
def test_a_short_last_number_is_not_taken_for_a_cut_one(database, tmp_path, above):
    rows = "".join(f"{step},0.12345{step}\n" for step in range(above))
    with pytest.warns(MetranaWarning, match="It is kept"):
        import_path(write(tmp_path / "run.csv", f"step,loss\n{rows}9,0.5"), store=database)
    assert curve(database, "run", "loss") == {**{step: float(f"0.12345{step}") for step in range(above)}, 9: 0.5}


@pytest.mark.parametrize(
    "spelling", ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%y %H:%M", "%Y/%m/%d %H:%M", "%d-%b-%Y %H:%M"]
)
def test_a_spreadsheets_dates_are_read_where_one_of_them_shows_the_order(database, tmp_path, spelling):
    times = [datetime(2024, 3, 4, 13, 5), datetime(2024, 3, 15, 1, 0), datetime(2024, 4, 2, 23, 59)]
    rows = "".join(f"{episode},{time:{spelling}},1\n" for episode, time in enumerate(times))
    import_path(write(tmp_path / "run.csv", f"episode,timestamp,ret\n{rows}"), store=database)
    stored = env_points(database, "run", "ret", columns=["timestamp"])
    assert [time.timestamp() for (time,) in stored] == [time.timestamp() for time in times]


@pytest.mark.parametrize("cells", [("13/01/2024", "01/13/2024"), ("2024-01-01", "12:30"), ("2024-01-01", "now")])
def test_dates_that_disagree_or_lack_a_day_are_refused(database, tmp_path, cells):
    with refused(database, "line 3: .* is not a time"):
        import_path(write(tmp_path / "run.csv", "step,timestamp,r\n0,{},1\n1,{},1\n".format(*cells)), store=database)


@pytest.mark.parametrize("text", ["step,a;b,c|d\n0,1.5,2\n", "c, d, e;step;a;b\n2;0;1,5;1\n", "a,b|step\n1.5|0\n"])
def test_names_may_hold_the_other_separators(database, tmp_path, text):
    import_path(write(tmp_path / "run.csv", text), store=database)
    assert curve(database, "run", "a;b" if text.startswith("step") else "a,b" if "|step" in text else "a") == {0: 1.5}


def test_half_a_character_at_the_end_is_a_cut(database, tmp_path):
    (tmp_path / "run.csv").write_bytes("step,loss\n0,1\n1,25".encode("utf-16")[:-1])
    with pytest.warns(MetranaWarning, match="line 3: this last line is cut off"):
        import_path(tmp_path / "run.csv", store=database)
    assert curve(database, "run", "loss") == {0: 1}


@pytest.mark.parametrize(
    ("text", "cause", "options", "value"),
    [
        ("step;loss\n0;1.234\n", "line 2: '1.234' .* could be 1.234 or 1234.*--decimal", {"decimal": ","}, 1234),
        ('step,loss\n0,"1,234"\n', "line 2: '1,234' .* could be 1234 or 1.234.*--decimal", {"decimal": ","}, 1.234),
        ("step:loss\n0:1.5\n", "no column says where.*--separator", {"separator": ":"}, 1.5),
        ("step,loss,\u00e4\n0,2,1\n", "line 1: this is not utf-8.*--encoding", {"encoding": "cp1252"}, 2),
        ("iteration,loss\n0,2\n", "no column says where.*--column step=", {"columns": {"step": "Iteration"}}, 2),
        (
            "step,loss,timestamp\n0,2,01/02/2024\n",
            "line 2: .*not a time.*--column",
            {"columns": {"timestamp": None}, "metrics": ["loss"]},
            2,
        ),
        (
            "step,loss,timestamp\n0,2,15\n",
            "line 2: .*not a time.*--column",
            {"columns": {"timestamp_ms": "timestamp"}},
            2,
        ),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(database, tmp_path, text, cause, options, value):
    path = write(tmp_path / "run.csv", text, "cp1252")
    with refused(database, rf"run\.csv.*{cause}"):
        import_path(path, store=database)
    import_path(path, store=database, **options)
    assert curve(database, "run", "loss") == {0: value}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("900,a", "it has 2 cells"),
        ("900,a,1,5", "it has 4 cells"),
        ("900,a,oops", "'oops' in column 'value' is not a number"),
        ('900,a,"1,5"', "'1,5' .* decimal mark"),
        ("-1,a,1", "'-1' in column 'step' must be a whole number"),
        (",a,1", "the empty cell in column 'step'"),
        ("900,,1", ".*empty"),
        ("5,a,7", "'a' at step 5 is 7.0, but line 7 has 0.5 there.*--label"),
    ],
)
def test_line_numbers_hold_across_blocks_blank_lines_and_quoted_line_ends(database, tmp_path, tiny_chunks, line, cause):
    rows = [f"{step},a,0.5\n" for step in range(300)]
    text = "".join(
        ["step,metric,value\n", *rows[:250], '\n0,"two\n' + "\n" * 400 + 'lines",1\n', *rows[250:], f"{line}\n0,b,1\n"]
    )
    with refused(database, f"line 705: {cause}"):
        import_path(write(tmp_path / "run.csv", text), store=database)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("row", ["Total,3,1237.375\n", "\nTOTAL:,,1237.375\n"])
def test_a_row_of_totals_gives_no_points(database, tmp_path, name, row):
    path = write(tmp_path / name, FILES[name] + row)
    if name == "points.csv":  # where it stands in the column of environments
        with refused(database, "looks like a row of totals"):
            import_path(path, store=database)
        return
    with pytest.warns(MetranaWarning, match="sums up the others"):
        import_path(path, store=database, run_name="run")
    assert env_points(database, "run", "episode_reward", columns=["value"]) == [(value,) for value in VALUES]


@pytest.mark.parametrize("name", ["trainer_state.JSON", "Trainer_State.json"])
def test_a_trainers_state_is_known_in_any_letter_case(database, tmp_path, name):
    path = write(tmp_path / "run" / name, '{"global_step": 2, "log_history": [{"step": 1, "loss": 0.5}]}')
    assert [import_path(place, store=database) for place in (path, path.parent)] == [
        [Transferred("run", added)] for added in (1, 0)
    ]
    assert curve(database, "run", "loss") == {1: 0.5}


@pytest.mark.parametrize(
    ("name", "text", "metric"),
    [
        ("history.csv", "_STEP,LOSS,_TIMESTAMP\n3,2,1700000000\n", "LOSS"),
        ("progress.txt", "EPOCH\tTOTALENVINTERACTS\n3\t2\n", "total_env_steps"),
        ("chart.csv", "step,run - r,run - r__min,run - r__max\n3,2,1,4\n", "r"),
    ],
)
def test_a_tools_columns_are_known_in_any_letter_case(database, tmp_path, name, text, metric):
    import_path(write(tmp_path / "run" / name, text).parent, store=database)
    assert curve(database, "run", metric) == {3: 2}
