"""Lines come out the same however the file's bytes are cut into chunks."""

import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from posetok.errors import DataError
from posetok.store import jsonl


@given(
    parts=st.lists(
        st.sampled_from(["\n", "\r", "\r\n", " ", "\xa0", "{}", '{"é": 1}']), max_size=20
    ),
    chunk=st.integers(3, 9),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    name=st.sampled_from(["a.jsonl", "a.jsonl.gz"]),
)
def test_lines_are_those_of_pythons_text_files(tmp_path_factory, parts, chunk, encoding, name):
    text, path = "".join(parts), tmp_path_factory.getbasetemp() / name
    data = text.encode(encoding)
    path.write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "_CHUNK_BYTES", chunk)
        lines = [(number, line.decode().strip()) for number, line in jsonl.json_lines(path)]
    expected = enumerate(map(str.strip, io.StringIO(text, newline=None)), 1)
    assert lines == [(number, line) for number, line in expected if line]


def test_a_line_past_the_limit_is_refused(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b"{}\n" + b"1" * (2 << 20))
    with pytest.raises(DataError, match="line 2 is over 1 MiB"):
        list(jsonl.line_batches(path, 1 << 20))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": "\xe9"}', "line 7: it is not UTF-8"),
        (b'{"a": 1', "line 7, column 7"),
        (b"[1]", "line 7: not a JSON object"),
        (b'{"b": NaN}', "line 7: the record has no `a`"),
    ],
)
def test_a_bad_record_names_its_line_and_cause(line, cause):
    with pytest.raises(DataError, match=cause):
        jsonl.parse_record(line, 7, "a")
