"""Files of prompts as spreadsheets save them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphswitch.cli.files import input_file
from graphswitch.cli.files.input_file import read_requests
from graphswitch.cli.files.input_formats import InputOptions
from graphswitch.cli.files.template import Template

ROWS = [('one, or\ntwo; "é"', {"id": "1"}), ("three", {"id": "2"})]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(content, name="in.csv", **options):
        (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(line.prompt, line.labels) for line in read_requests(path, {}, InputOptions(**options)).lines]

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
    assert read(saved(rows, separator).encode(encoding), encoding=encoding if encoding == "cp1252" else None) == ROWS


CELLS = st.text(' ab,;|\t"\n{}=é', min_size=1).filter(str.strip)


def test_any_cells_come_back(read):
    @given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t|"), st.sampled_from([0, csv.QUOTE_ALL]))
    def check(rows, separator, quoting):
        text = saved([("question", "note"), *rows], separator, quoting=quoting)
        assert read(text, "in.txt", column="Question") == [(prompt, {"note": note}) for prompt, note in rows]

    check()


def test_one_column_keeps_its_commas_and_may_have_a_title(read):
    for above in ("", "My prompts\n\n", "sep=;\n"):
        assert read(above + 'Prompt\na, b\n"c\nd"\n') == [("a, b", {}), ("c\nd", {})]


def test_spaces_belong_to_a_cell_unless_the_header_is_padded_too(read):
    assert read('id,prompt\n1,  a \n2,"f():\n    "\n') == [("  a ", {"id": "1"}), ("f():\n    ", {"id": "2"})]
    assert read('id, prompt\n1, a\n2, " b, c "\n') == [("a", {"id": "1"}), (" b, c ", {"id": "2"})]
    assert read("id | prompt | x\n1  | a      | b\n") == [("a", {"id": "1", "x": "b"})]


def test_a_template_s_names_are_filled_or_refused_and_other_braces_stay(read):
    template = Template('{ text } in {Language}, as {"a": {"b": 1}}, x{2} or {{name}}')
    rest = ', as {"a": {"b": 1}}, x{2} or {name}'
    prompts = [prompt for prompt, _ in read("prompt,language\na,{text}\nb\n", template=template)]
    assert prompts == ["a in {text}" + rest, "b in " + rest]
    with pytest.raises(
        ValueError, match=r"--template has \{langauge\}, but there is only \{prompt\}, \{language\}, \{text\}"
    ):
        read("prompt,language\na,b\n", template=Template("{text} {langauge}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,question\n1,a\n", "no column 'prompt'; name one of 'id', 'question' with --column"),
        ("id,prompt\n1,a, b\n", "line 2: it has more cells than the header's 2"),
        ('id,prompt\n1,a\n2,"b\n3,c\n', "line 3: its quotes do not pair up"),
        ("prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        ("a,A,prompt\n1,2,b\n", "two columns are named 'a'"),
        ("Prompt\nid,prompt\n1,a\n", "line 1 and line 2 could each be the header"),
        ("a, b\nc\n", "no column 'prompt'"),
        ("question\nWhy?\n", "name one of 'question' with --column"),
        ("id,kind,text\n1,question,a\n2,prompt,b\n3,question,c\n", "line 3 has the cell 'prompt', but line 1 could be"),
        (",kind\n0,prompt\n1,answer\n", "line 2 has the cell 'prompt', but line 1 could be"),
        ("id;text\n1;Be quick, prompt\n2;b\n", "line 2 has the cell 'prompt', but line 1 could be"),
        ("word\nquick\nprompt\nfast\n", "line 3 has the cell 'prompt', but line 1 could be"),
        *((text, "has 0 prompts") for text in ("id,prompt\n", "", "\ufeff")),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(("encoding", "text"), [("cp1250", "příliš"), ("cp1251", "привет"), ("cp1253", "λόγος")])
def test_another_encoding_is_read_by_name_and_never_assumed(read, encoding, text):
    assert read(text.encode(encoding), "in.txt", encoding=encoding) == [(text, {})]
    with pytest.raises(ValueError, match=r"line 1 is not utf-8; .* --encoding"):
        read(text.encode(encoding), "in.txt")
    with pytest.raises(ValueError, match="begins with the mark of utf-8"):
        read(text.encode("utf-8-sig"), "in.txt", encoding=encoding)
    with pytest.raises(ValueError, match="unknown encoding 'klingon'"):
        read("a", encoding="klingon")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_names_the_encoding_and_a_stray_byte_s_line_is_named(read, encoding, newline):
    text = f"\ufeffé上{newline}b{newline}c"
    assert [prompt for prompt, _ in read(text.encode(encoding), "in.txt")] == ["é上", "b", "c"]
    with pytest.raises(ValueError, match=f"line 3 is not {encoding[:6].rstrip('-')}"):
        read((text + "\udc92d").encode(encoding, "surrogatepass"), "in.txt")


def test_the_limits_hold_for_rows_and_for_what_a_template_makes(read, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINES", 3)
    monkeypatch.setattr(input_file, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="over 3 prompts"):
        read("prompt\n" + "a\n" * 4)
    with pytest.raises(ValueError, match=r"line 3: by here .* over the limit of 100"):
        read("prompt\n" + "a\n" * 3, template=Template("{text}" * 60))
    with pytest.raises(ValueError, match=r"needs \{text\}"):
        Template("Summarise")
