"""Files of prompts as spreadsheets save them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphswitch as gs
from graphswitch.cli import input_file
from graphswitch.cli.input_file import InputOptions, Template, read_requests

ROWS = [('one, or\ntwo; "é"', {"id": "1"}), ("three", {"id": "2"})]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(content, name="in.csv", **options):
        (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (line.prompt, line.labels) for line in read_requests(path, gs.SamplingParams(), InputOptions(**options))
        ]

    folder = tmp_path_factory.mktemp("tables")
    return read


def saved(rows, separator=",", **options):
    csv.writer(file := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("above", [[], [["Prompts, March"], []], [["sep=;"]], [["My prompts", "", ""], ["", "", ""]]])
def test_any_separator_encoding_and_title(read, separator, encoding, above):
    rows = [*above, ["ID", " PROMPT ", ""], ["1", ROWS[0][0], ""], ["", "", ""], [], ["2", "three"]]
    assert read(saved(rows, separator).encode(encoding)) == ROWS


CELLS = st.text(' ab,;|\t"\n{}=é', min_size=1).map(str.strip).filter(bool)


def test_any_cells_come_back(read):
    @given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t|"), st.sampled_from([0, csv.QUOTE_ALL]))
    def check(rows, separator, quoting):
        text = saved([("question", "note"), *rows], separator, quoting=quoting)
        assert read(text, "in.txt", column="Question") == [(prompt, {"note": note}) for prompt, note in rows]

    check()


def test_one_column_keeps_its_commas_with_a_header_or_without(read, capsys):
    assert read('Prompt\na, b\n"c\nd"\n') == [("a, b", {}), ("c\nd", {})]
    assert capsys.readouterr().err == ""
    assert read("a, b\nc\n") == [("a, b", {}), ("c", {})]
    assert "no column 'prompt', so every row is one" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,question\n1,a\n", "no column 'prompt'; name one of 'id', 'question' with --column"),
        ("id,prompt\n1,a, b\n", "line 2: it has more cells than the header's 2"),
        ('id,prompt\n1,a\n2,"b\n3,c\n', "line 3: its quotes do not pair up"),
        ("id,prompt\n1,\n", "line 2: prompt is empty"),
        ("prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        ("a,A,prompt\n1,2,b\n", "two columns are named 'a'"),
        ("Prompt\nid,prompt\n1,a\n", "line 1 and line 2 could each be the header"),
        *((text, "has 0 prompts") for text in ("id,prompt\n", "", "\ufeff")),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(("encoding", "text"), [("cp1250", "příliš"), ("cp1251", "привет"), ("cp1253", "λόγος")])
def test_another_encoding_is_read_by_name_and_never_assumed_silently(read, capsys, encoding, text):
    assert read(text.encode(encoding), "in.txt", encoding=encoding) == [(text, {})]
    assert capsys.readouterr().err == ""
    read(text.encode(encoding), "in.txt")
    assert "Windows-1252 was assumed; if that is wrong, name its --encoding" in capsys.readouterr().err
    with pytest.raises(ValueError, match="unknown encoding 'klingon'"):
        read("a", encoding="klingon")


def test_the_limits_hold_for_rows_and_for_what_a_template_makes(read, monkeypatch):
    monkeypatch.setattr(input_file, "MOST_LINES", 3)
    monkeypatch.setattr(input_file, "MOST_BYTES", 100)
    with pytest.raises(ValueError, match="over 3 prompts"):
        read("prompt\n" + "a\n" * 4)
    with pytest.raises(ValueError, match=r"line 3: by here .* over the limit of 100"):
        read("prompt\n" + "a\n" * 3, template=Template("{text}" * 60))
    with pytest.raises(ValueError, match=r"needs \{text\}"):
        Template("Summarise: {txt}")
