import json
from math import inf

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from posetok import DataError
from posetok.readers.captions import Caption, own_captions, read_captions

EXPECTED = [Caption("007", 'walks, says "#1"'), Caption("b", "springt über", 1.5, 62)]
ROWS = [
    {"video_id": "007", "text": EXPECTED[0].text, "start": None, "end": None},
    {"video_id": "b", "text": "springt über", "start": 1.5, "end": 62},
]
QUOTED = '"walks, says ""#1"""'


@pytest.fixture
def read(tmp_path):
    def written(name, text, *videos):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_captions(tmp_path / name, videos)

    return written


@pytest.mark.parametrize(
    "text",
    [
        f"video_id,text,start,end\n007,{QUOTED},,\nb,springt über,1.5,62",
        f"\ufeffsep=;\r\nVideo ID;Caption;Start (s);End (s);;\r\n007;{QUOTED}\r\n;;;\r\n"
        "b;springt über;1,500;62,0;;\r\n",
        f"Captions\n\nend_time\tstart_time\tvideo\ttext\nnan\tnan\t007\t{QUOTED}\n"
        "0:01:02\t0:00:01.5\tb\tspringt über\n",
        f"video_id,text,start,end\n,,s,s\n007,{QUOTED},,\nb,springt über,1.5,62\n",
        f"file name,text,start,end\n007,{QUOTED},,\nb,springt über,1.5,62\n",
        f",video_id, text, start, end\n0,007, {QUOTED}, 0, 0\n1, b , springt über , 1.5, 62\n",
    ],
)
@pytest.mark.parametrize("name", ["c.csv", "c.txt"])
def test_tables_as_people_save_them(read, name, text):
    assert read(name, text) == EXPECTED


def test_jsonl_and_parquet(read, tmp_path):
    assert read("c.jsonl", "\n\n".join(map(json.dumps, ROWS))) == EXPECTED
    assert read("c.json", json.dumps(ROWS)) == EXPECTED
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "c.parquet")
    assert read_captions(tmp_path / "c.parquet") == EXPECTED
    both = read("c.jsonl", '{"video_id": 7.0, "captions": ["a", "b"], "end": 2}')
    assert both == [Caption("7", "a", 0, 2), Caption("7", "b", 0, 2)]


def test_humanml3d_texts(tmp_path):
    (texts := tmp_path / "texts").mkdir()
    (tmp_path / "train.txt").write_text("007\n")
    (texts / "._007.txt").write_bytes(b"\0\xff")
    (texts / "007.txt").write_text('walks, says "#1"#walk/VERB#0.0#0.0\n\nsits#sit/VERB#nan#nan\n')
    (texts / "b.txt").write_text("springt über#x/X#1.5#62.0\r\nrests##3#nan", "utf-8-sig")
    more = [Caption("007", "sits"), Caption("b", "rests", 3, inf)]
    assert read_captions(tmp_path) == [EXPECTED[0], more[0], EXPECTED[1], more[1]]
    assert read_captions(texts / "b.txt") == [EXPECTED[1], more[1]]


def test_a_table_of_frames_says_each_caption_once(read, tmp_path):
    frames = "frame,person_id,text\n0,1,waves\n0,2,sits\n1,1,waves\n1,2,\n"
    expected = [Caption("v", "waves", person="1"), Caption("v", "sits", person="2")]
    assert read("v.csv", frames, "v") == expected
    (tmp_path / "w.csv").write_text("frame,x\n0,1\n")
    inputs = [(tmp_path / name, name[0]) for name in ("v.csv", "w.csv", "absent.npy")]
    assert own_captions(inputs) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.csv", "video_id,label\na,b", "no column `text` or `caption`"),
        ("c.csv", "take,text\na,b", "line 2 has no video_id"),
        ("c.csv", "video_id,text\na,walks, then sits", "line 2 has 3 cells"),
        ("c.csv", 'video_id,text\na,"walks\nb,sits\n', "line 2 is not valid CSV"),
        ("c.csv", "video_id,text,text\na,b,c", "two columns named 'text'"),
        ("c.csv", "video_id,text,start,end\na,b,3,2", "line 2 runs from 3 to 2 s"),
        ("c.csv", "video_id,text,start,end\na,b,1:30,2:00", "'1:30' is unclear"),
        ("c.csv", 'video_id,text,end\na,b,"1,200"', "'1,200' is unclear"),
        ("c.csv", "video_id,text,start_frame,end_frame\na,b,3,9", "'start_frame' looks like"),
        ("c.csv", "video_id,text,start,duration\na,b,3,9", "'duration' looks like a range"),
        ("c.csv", "video_id,frame,text\na,0,b\na,1,c", "changes from one frame"),
        ("c.csv", "video_id,text\na,über".encode("cp1252"), "UTF-8"),
        ("c.jsonl", '{"video_id": "a", "text": {"en": "b"}}', "is not text"),
        ("c.txt", "a#a/X#0#0\nb#b/X#0", "line 2 is not caption#tags#start#end"),
        ("c.parquet", "PAR1", "Parquet"),
        ("c.xlsx", "PK", "Give CSV, JSONL or Parquet"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, name, text, cause):
    with pytest.raises(DataError) as refusal:
        read(name, text)
    assert name in str(refusal.value) and cause in str(refusal.value)
