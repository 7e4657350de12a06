"""Finding the sentences and labels in files as people save them."""

import pytest

from quantline.data.sentences import read_sentences
from quantline.errors import QuantlineError

ROWS = [('the cat, "a" dog', "1"), ("a café ran", "0")]
CSV = 'id,text,label\n7,"the cat, ""a"" dog",1\n8,a café ran,0\n'
TSV = 'Sentence\tLabel\nthe cat, "a" dog\t1\na café ran\t0\n'
JSONL = (
    '{"text": "the cat, \\"a\\" dog", "label": true}\n\n{"label": 0, "text": "a caf\\u00e9 ran"}'
)
FORMS = {
    "plain.csv": CSV.encode(),
    "MARKED.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.csv": CSV.replace("\n", "\r").encode(),
    "titled.csv": f"Reviews of 2024,,\n,,\n{CSV},,\n\n".encode(),
    "joined.csv": CSV.replace("8,", "id,text,label\n8,").encode(),
    "semicolons.csv": 'sep=;\nlabel;text\n1;"the cat, ""a"" dog"\n0;a café ran'.encode(),
    "other name.csv": CSV.replace("text", "body").encode(),
    "tabs.csv": TSV.encode(),
    "plain.tsv": TSV.encode(),
    "spreadsheet.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "plain.jsonl": JSONL.encode(),
    "other name.jsonl": JSONL.replace("text", "body").encode("utf-16"),
}


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sentences(folder / name)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_sentences_and_labels(tmp_path, name):
    found, notes = read(tmp_path, name, FORMS[name])
    assert [(sentence.text, sentence.label) for sentence in found] == ROWS
    assert ["taken from 'body'" in note for note in notes] == [True] * name.startswith("other")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("s.txt", "text\n\n  a b \u2028c\r\nd", {1: "text", 3: "a b \u2028c", 4: "d"}),
        ("s.csv", 'text,n\n"a\nb",1\n,2\nc,3', {2: "a\nb", 5: "c"}),
        ("s.csv", 'text\na, b\n"c, d"', {2: "a, b", 3: "c, d"}),
        (
            "s.csv",
            "a cat, a dog\nthe cat\nthe dog",
            {1: "a cat, a dog", 2: "the cat", 3: "the dog"},
        ),
        ("s.csv", "1;the cat\n0;the dog", {1: "the cat", 2: "the dog"}),
        ("s.tsv", 'sentence\tn\n"a" b\t1\n"c\t2', {2: '"a" b', 3: '"c'}),
        ("s.tsv", "premise\thypothesis\na\tb", {2: "a | b"}),
        ("s.jsonl", '"a b"\n{"text": null}\n{"text": ["c", "d"]}', {1: "a b", 3: "c d"}),
    ],
)
def test_a_sentence_is_known_by_the_line_that_it_starts_on(tmp_path, name, content, expected):
    found, _ = read(tmp_path, name, content)
    assert {sentence.line: sentence.text for sentence in found} == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.txt", b"a\n\x81 ", "s.txt is not text: it is not in UTF-8, UTF-16"),
        ("s.txt", " \n", "holds no sentences"),
        ("s.csv", "", "holds no sentences"),
        ("s.csv", "text,label\n", "holds no sentences"),
        ("s.csv", "text,label\na, b,1", "s.csv:2 has 3 cells, where the table has 2"),
        ("s.csv", 'text,label\na,1\n"b,1\nc,0', "s.csv:3 is not valid CSV"),
        ("s.csv", "title,body\na b,c d", "several columns .* 'title', 'body'"),
        ("s.csv", "x,y\n1,2", "no column .* 'x', 'y'"),
        ("s.jsonl", '{"text": "a"}\n{"text":', "s.jsonl:2 is not JSON"),
        ("s.jsonl", "[1]", "s.jsonl:1 holds neither an object nor a string"),
    ],
)
def test_an_unusable_file_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(QuantlineError, match=message):
        read(tmp_path, name, content)
