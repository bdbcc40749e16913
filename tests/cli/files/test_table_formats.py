"""Prompts from xlsx, Parquet, rows of JSON and OpenAI's batches, and results as tables."""

import csv
import datetime
import decimal
import json
import zipfile
from pathlib import Path

import chatting
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from graphswitch.cli import app, batch
from graphswitch.cli.files import input_file
from graphswitch.cli.files.input_formats import InputOptions
from graphswitch.cli.files.template import Template

ROWS = [["Id", "Review", "stars"], [1, 'très "bien",\nmerci', 5], [2, '=HYPERLINK("x")', -1], [3, "上", 3]]
CHOICES = "--column", "review", "--choices", 'good, "bad, sadly"'
OUTPUTS = ["out.csv", "out.tsv", "out.parquet"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chatting.saved(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    def run(source, output, *options):
        arguments = "generate", "--model", folder, "--input", source, "--output", output, *options
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    return run


def save(name, rows, separator=","):
    header, *body = rows
    records = [dict(zip(header, row, strict=True)) for row in body] if name.endswith(("jsonl", "parquet")) else None
    if name.endswith("jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, records)))
    elif name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(records), name)
    elif name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        for cell in (cell for row in book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        book.save(name)
    else:
        with Path(name).open("w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(rows)
    return name


def table(name, separator=None):
    if name.endswith("parquet"):
        return pq.read_table(name).to_pylist()
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=separator or ("\t" if name.endswith("tsv") else ",")))


def read(name, **options):
    return input_file.read_requests(Path(name), {}, InputOptions(**options)).lines


@pytest.mark.parametrize("source", ["in.csv", "in.jsonl", "in.xlsx", "in.parquet"])
def test_any_field_of_any_format_is_a_prompt_or_goes_into_a_template(run, source):
    save(source, ROWS)
    lines = read(source, column="review")
    assert [line.prompt for line in lines] == [row[1] for row in ROWS[1:]]
    assert [{name: str(cell) for name, cell in line.labels.items()} for line in lines][1] == {"id": "2", "stars": "-1"}
    for options in (
        {"template": Template("{stars}: {REVIEW}")},
        {"template": Template("{stars}: {text}"), "column": "Review"},
    ):
        assert read(source, **options)[2].prompt == "3: 上"
    with pytest.raises(ValueError, match="no column 'opinion'; name one of 'Id', 'Review', 'stars'"):
        read(source, column="opinion")


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_table_has_every_column_the_bare_label_and_no_formula(run, output):
    result = run(save("in.xlsx", [*ROWS, [4, None, 1]]), output, *CHOICES)
    assert result.exit_code == 1 and "1 of 4 failed" in result.stderr
    rows, is_text = table(output), output != "out.parquet"
    assert list(rows[0]) == ["Id", "Review", "stars", "text", "finish_reason", "error", "fingerprint"]
    assert [row["Review"] for row in rows[:3]] == [ROWS[1][1], "'" * is_text + ROWS[2][1], "上"]
    assert rows[1]["stars"] == ("-1" if is_text else -1)
    assert {row["text"] for row in rows[:3]} <= {"good", "bad, sadly"}
    assert (rows[3]["finish_reason"], rows[3]["error"]) == ("error", "the prompt is empty")
    assert Path(output).read_bytes().startswith(b"\xef\xbb\xbf" if is_text else b"PAR1")


def test_no_name_cell_or_answer_is_a_formula(run):
    cells = ["=1+1", "+a", "-a", "@a", "\t1", " =1", "-2+3", "\uff1d1"]
    run(save("in.csv", [["prompt", "=name"], *(["a", cell] for cell in cells)], ";"), "out.csv", "--choices", "=a,@b")
    rows = table("out.csv", ";")
    assert [row["'=name"] for row in rows] == [f"'{cell}" for cell in cells]
    assert {row["text"] for row in rows} <= {"'=a", "'@b"}


def test_no_part_of_a_cell_is_a_formula_where_a_spreadsheet_splits_it_elsewhere(run):
    guarded = {"a;=1;b": "a;'=1;b", "a\n-f(1)": "a\n'-f(1)", "a, +x|'y'!A0": "a, '+x|'y'!A0"}
    cells = guarded | {text: text for text in ("Good:\n- cheap (and near)\n- warm!", "1, -2")}
    for options in ([], ["--resume"]):
        source = save("in.csv", [["review"], *([cell] for cell in cells)])
        assert run(source, "out.csv", *CHOICES, *options).exit_code == 0
        assert [row["review"] for row in table("out.csv")] == list(cells.values())


@pytest.mark.parametrize("change", [lambda text: (text + "Total,5").encode(), lambda text: text.encode("utf-16")])
def test_a_table_that_its_user_has_added_to_or_saved_otherwise_is_left_alone(run, change):
    run(save("in.csv", [*ROWS, [4, "", 1]]), "out.csv", *CHOICES)
    Path("out.csv").write_bytes(changed := change(Path("out.csv").read_bytes().decode("utf-8-sig")))
    assert Path("out.csv.partial").exists()
    assert run(save("in.csv", [*ROWS, [4, "", 1], [5, "a", 1]]), "out.csv", *CHOICES, "--resume").exit_code == 2
    assert Path("out.csv").read_bytes() == changed


@pytest.mark.parametrize("output", OUTPUTS[::2])
def test_a_schemas_fields_become_columns_and_answers_that_were_cut_short_are_counted(run, output):
    fields = {"stars": {"enum": [4]}, "error": {"enum": [False]}, "tags": {"const": [{"a": 1}]}}
    schema = json.dumps({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    Path("in.jsonl").write_text('{"prompt": "a", "stars": 1}\n{"prompt": "b", "max_new_tokens": 2}')
    assert "1 of 2 were cut short" in run("in.jsonl", output, "--schema", schema).stderr
    whole, cut = table(output)
    expected = ["1", "4", "false"] if output == "out.csv" else [1, 4, False]
    assert [whole[name] for name in ("input_stars", "stars", "answer_error", "tags")] == [*expected, '[{"a": 1}]']
    assert cut["finish_reason"] == "length" and cut["text"] and not cut["stars"]
    run("in.jsonl", output, "--schema", '{"enum": ["é"]}', "--overwrite")
    assert table(output)[0]["text"] == "é"


def test_parquet_keeps_its_own_types_and_may_hold_messages(run):
    columns = {
        "messages": [[{"role": "user", "content": "a"}]],
        "when": pa.array([1], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2020, 1, 2)],
        "price": [decimal.Decimal("1.10")],
        "blob": [b"\xff"],
        "small": pa.array([1], pa.int8()),
    }
    pq.write_table(given := pa.table(columns), "in.parquet")
    for options in ([], ["--resume"]):
        assert run("in.parquet", "out.parquet", "--max-new-tokens", "2", *options).exit_code == 0
        assert pq.read_table("out.parquet").select(list(columns)).equals(given)
    [line] = read("in.parquet")
    assert line.prompt == columns["messages"][0]
    assert [line.labels[name] for name in ("day", "price", "blob")] == ["2020-01-02", "1.10", "/w=="]
    assert "00.000000001" in line.labels["when"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_finished_table_takes_new_rows_and_refuses_other_work(run, output):
    run(save("in.csv", ROWS[:3]), output, *CHOICES)
    assert "has results already" in run("in.csv", output, *CHOICES).stderr
    assert "auto: 1 prompts" in run(save("in.csv", ROWS), output, *CHOICES, "--resume").stderr
    before = Path(output).read_bytes()
    run("in.csv", f"whole.{output}", *CHOICES)
    assert table(output) == table(f"whole.{output}")
    for rows, options, message in (
        ([ROWS[0], [1, "other", 5], *ROWS[2:]], CHOICES, "row 1 is for another input"),
        ([[*row, "x"] for row in ROWS], CHOICES, "has other columns"),
        (ROWS[:2], CHOICES, "row 2 is for another input"),
        (ROWS, (*CHOICES[:3], "yes,no"), "other sampling settings"),
    ):
        assert message in run(save("in.csv", rows), output, *options, "--resume").stderr
    assert Path(output).read_bytes() == before and not list(Path().glob("*.partial"))


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_table_that_is_torn_anywhere_resumes_from_its_journal(run, output, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(batch.OutputFile, "finish", lambda self: None)
        run(save("in.csv", ROWS), output, *CHOICES)
    whole, journal = Path(output).read_bytes(), Path(f"{output}.partial").read_bytes()
    for size in {0, 2, 20, *range(len(whole) - 2, 0, -len(whole) // 7)}:
        for zeros in (0, 9):
            Path(output).write_bytes(whole[:size] + bytes(zeros)), Path(f"{output}.partial").write_bytes(journal)
            assert "auto: 0 prompts" in run("in.csv", output, *CHOICES, "--resume").stderr
            assert Path(output).read_bytes() == whole


def test_a_corrected_answer_stays_and_a_file_of_another_kind_is_left_alone(run):
    run(save("in.csv", ROWS[:2]), "out.csv", *CHOICES)
    [row] = table("out.csv")
    save("out.csv", [list(row), list((row | {"text": "mine"}).values())])
    run(save("in.csv", ROWS), "out.csv", *CHOICES, "--resume")
    assert [row["text"] == "mine" for row in table("out.csv")] == [True, False, False]
    for name in OUTPUTS:
        Path(name).write_text("precious")
        assert (run("in.csv", name, *CHOICES, "--resume").exit_code, Path(name).read_text()) == (2, "precious")
    assert "end its name in .csv" in run("in.csv", "out.xlsx", *CHOICES).stderr and not Path("out.xlsx").exists()


def test_json_lines_under_a_tables_name_become_that_table(run):
    run(save("in.csv", ROWS[:3]), "out.jsonl", *CHOICES)
    Path("out.jsonl").rename("out.csv")
    assert "auto: 1 prompts" in run(save("in.csv", ROWS), "out.csv", *CHOICES, "--resume").stderr
    run("in.csv", "whole.csv", *CHOICES)
    assert table("out.csv") == table("whole.csv")


def test_a_field_is_a_setting_only_in_a_request(run):
    save("in.jsonl", [["prompt", "temperature", "city", "text"], ["a", 30, "Oslo", "t"], [None, 1, "Rome", "u"]])
    request, empty = read("in.jsonl")
    assert (request.params.temperature, request.labels, empty.prompt) == (30, {"city": "Oslo", "input_text": "t"}, "")
    row, _ = read("in.jsonl", column="prompt")
    assert (row.params.temperature, row.labels["temperature"]) == (0, 30)


def test_openais_batch_lines(run):
    def lines(url="/v1/chat/completions", **more):
        body = {"model": "theirs", "messages": chatting.HELLO, "max_tokens": 3, "n": 1} | more
        Path("in.jsonl").write_text(json.dumps({"custom_id": "a", "method": "POST", "url": url, "body": body}))
        return read("in.jsonl")

    form = {"type": "json_schema", "json_schema": {"name": "p", "schema": chatting.PERSON}}
    [line] = lines(response_format=form, logprobs=True, top_logprobs=2, temperature=0.5)
    assert (line.prompt, line.labels, json.loads(line.params.json_schema)) == (
        chatting.HELLO,
        {"custom_id": "a"},
        chatting.PERSON,
    )
    assert (line.params.max_new_tokens, line.params.logprobs, line.params.temperature) == (3, 2, 0.5)
    assert run("in.jsonl", "out.csv").exit_code == 0 and table("out.csv")[0]["custom_id"] == "a"
    assert lines(max_completion_tokens=9)[0].params.max_new_tokens == 3
    lines("/v1/completions", messages=None, prompt="One, two,")
    run("in.jsonl", "continued.csv")
    run(save("in.csv", [["prompt"], ["One, two,"]]), "raw.csv", "--raw", "--max-new-tokens", "3")
    assert [table("continued.csv")[0][name] == table("raw.csv")[0][name] for name in ("text", "fingerprint")] == [
        True
    ] * 2
    for more, message in (({"n": 2}, "body.n"), ({"tools": []}, "body.tools"), ({"url": "/v1/embeddings"}, "url must")):
        with pytest.raises(ValueError, match=message):
            lines(**more)


def test_a_workbook_as_people_keep_it(run):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in (
        ["Reviews of March"],
        [],
        [None, "prompt", "day"],
        [None, "a_x000D_\nb", datetime.date(2020, 1, 2)],
        [],
        [7, 12],
    ):
        sheet.append(row)
    book.save("in.xlsx")
    expected = [(4, "a\r\nb", {"day": "2020-01-02"}), (6, "12", {"column 1": 7})]
    assert [(line.number, line.prompt, line.labels) for line in read("in.xlsx")] == expected
    book.copy_worksheet(sheet)["C6"] = "=1+1"
    book.save("in.xlsx")
    assert len(read("in.xlsx", sheet="Data")) == 2
    for sheet, message in (
        (None, "name one with --sheet"),
        ("Data Copy", "formula in C6 has no result"),
        ("X", "no sheet 'X'"),
    ):
        with pytest.raises(ValueError, match=message):
            read("in.xlsx", sheet=sheet)


def test_a_damaged_or_swollen_file_is_refused(run, monkeypatch):
    for name in ("in.xlsx", "in.parquet"):
        Path(name).write_bytes(Path(save(name, ROWS)).read_bytes()[:-30])
        assert f"{name} " in (result := run(name, "out.csv", *CHOICES)).stderr and result.exit_code == 2
    monkeypatch.setattr(input_file, "MAX_BYTES", 20_000)
    with zipfile.ZipFile(save("in.xlsx", ROWS), "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr("more", bytes(10**6))
    save("in.parquet", [["prompt"], *[["a" * 100]] * 1000])
    pq.write_table(pa.table({"prompt": pa.array(["a" * 100] * 1000).dictionary_encode()}), "categories.parquet")
    for name in ("in.xlsx", "in.parquet", "categories.parquet"):
        with pytest.raises(ValueError, match="unpacks to over"):
            read(name)


def test_choices_for_one_prompt(folder):
    def answer(choices):
        return CliRunner().invoke(app, ["generate", "Well?", "--model", folder, "--choices", choices])

    assert answer("yes, no").stdout in ("yes\n", "no\n")
    assert [answer(each).exit_code for each in ("yes", "a,,b", "")] == [2] * 3
