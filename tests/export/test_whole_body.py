"""Half-seen people, rotations, fingers and bodies of one's own, from a run to a model and back."""

import json

import numpy as np
import pytest
import tomli_w
from scipy.spatial.transform import Rotation
from transformers import AutoTokenizer

import posetok as api
from megatron_files import read_documents
from posetok.body.body import SMPLH52, Body
from posetok.sampling import LiveDecoder, decode_ids
from walking import track_of, walk

WORM = {
    "name": "worm",
    "ahead": ["tail", "chest"],
    "joints": {
        "tail": {},
        "belly": {"parent": "tail", "offset": [0, 0.1, 0.3]},
        "chest": {"parent": "belly", "offset": [0, 0.1, 0.3]},
        "head": {"parent": "chest", "offset": [0, 0.2, 0.1]},
    },
}


@pytest.fixture(scope="module")
def runs(posetok, tmp_path_factory):
    """A person whose legs are hidden and who is seen from frame 3 to 43, and a worm."""
    root, person = tmp_path_factory.mktemp("whole"), walk(43)
    person[:, [2, 3, 5, 6]] = person[:3] = np.nan
    (root / "worm.toml").write_text(tomli_w.dumps(WORM))
    for name, track, body in (
        ("person", person, "h36m17"),
        ("worm", walk(20, Body.from_table(WORM)), root / "worm.toml"),
    ):
        np.save(root / f"{name}.npy", track)
        flags = [
            "--units=m",
            "--up=+y",
            "--fps=30",
            "--method=motion",
            "--body",
            body,
            "--workers=1",
        ]
        posetok("run", root / f"{name}.npy", "--output-dir", root / name, *flags)
    (root / "worm.toml").unlink()
    return root


@pytest.fixture(scope="module")
def both(posetok, runs, tiny_base):
    """The person's tokens are added to a tokenizer that has the worm's."""
    for run, base, target in ("worm", tiny_base, "first"), ("person", runs / "first", "both"):
        posetok("export", "tokenizer", runs / run, "--base", base, "--output-dir", runs / target)
    return AutoTokenizer.from_pretrained(runs / "both")


def guided(*arguments, **options):
    pytest.importorskip("torch")
    from posetok.sampling import PoseLogitsProcessor

    return PoseLogitsProcessor(*arguments, **options)


def sampled(processor, tokenizer):
    torch = pytest.importorskip("torch")

    torch.manual_seed(0)
    row = tokenizer.encode("go")
    while row[-1] != tokenizer.eos_token_id:
        row.append(int(processor(torch.tensor([row]), torch.rand(1, len(tokenizer))).argmax()))
    return row


def test_a_documents_span_is_what_was_seen(posetok, runs, tmp_path):
    (tmp_path / "c.csv").write_text(f"video_id,text,start,end\nperson,left,0,{43 / 30}\n")
    flags = ["--captions", tmp_path / "c.csv", "--mirror", "--output-dir", tmp_path]
    posetok("export", "text", runs / "person", *flags)
    rows = list(map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines()))
    for row in rows:
        assert (row["start"], row["end"], row["source"]) == (3 / 30, 43 / 30, "npy")
    original, image = (api.decode(row["text"]) for row in rows)
    assert np.isnan(original[:, :, 3]).all() and original.real_frames[-1] == 3
    np.testing.assert_allclose(
        image, original[:, :, list(image.body.mirror)] * (-1, 1, 1), atol=1e-5
    )


@pytest.mark.parametrize("name", ["person", "worm"])
def test_two_bodies_share_a_tokenizer_and_decode_without_their_tables(
    posetok, runs, both, tmp_path, name
):
    flags = ["--tokenizer", runs / "both", "--output-prefix", tmp_path / "p"]
    posetok("export", "megatron", runs / name, *flags)
    (ids,) = read_documents(tmp_path / "p")
    np.testing.assert_array_equal(decode_ids(ids, both), api.decode(runs / name))
    assert api.Tokenizer.load(tmp_path / "p.json") == api.Tokenizer.load(runs / name)
    posetok("export", "embeddings", runs / name, "--width", 4, "--output-dir", tmp_path)
    assert len(np.load(tmp_path / "embeddings.npy")) == len(
        api.Tokenizer.load(runs / name).vocabulary
    )
    guide = guided(api.Tokenizer.load(runs / name), both, max_windows=2)
    assert np.isfinite(decode_ids(sampled(guide, both), both)).all()


def test_sampling_hides_joints_only_on_request(runs, both):
    torch = pytest.importorskip("torch")

    ours = api.Tokenizer.load(runs / "person")
    prompt = torch.tensor([both.encode("go <motion1_h36m17_w8> <pelvis_start>")])
    hiding = both.convert_tokens_to_ids([tag for tag in ours.vocabulary if "unseen" in tag])
    for options in {}, {"allow_unseen": True}:
        scores = guided(ours, both, **options)(prompt, torch.zeros(1, len(both)))
        assert scores[0, hiding].isfinite().any() == bool(options)


def test_an_earlier_releases_tokenizer_samples_but_takes_no_new_run(
    posetok, runs, tiny_base, tmp_path
):
    from tokenizers import AddedToken

    ours, old = api.Tokenizer("motion"), AutoTokenizer.from_pretrained(tiny_base)
    old.add_tokens([AddedToken(tag, lstrip=True) for tag in ours.vocabulary[:15_990]])
    old.save_pretrained(tmp_path / "old")
    assert len(decode_ids(sampled(guided(ours, old, max_windows=1), old), old)) == 1
    with pytest.raises(api.UsageError, match="export tokenizer"):
        guided(ours, old, allow_unseen=True)
    flags = ["--tokenizer", tmp_path / "old", "--output-prefix", tmp_path / "p"]
    said = posetok("export", "megatron", runs / "person", *flags, code=1)
    assert "an earlier posetok" in said and f"tokenizer {runs / 'person'} --base" in said


def test_rotations_and_fingers_are_cropped_mirrored_and_decoded_live():
    ours, turns = api.Tokenizer("motion", "smplh52", rotations=True), np.linspace(0, 0.5, 32)
    quaternions = np.stack([0 * turns, np.sin(turns), 0 * turns, np.cos(turns)], axis=1)
    positions = SMPLH52.rest_pose @ Rotation.from_quat(quaternions).as_matrix().swapaxes(1, 2)
    channels = {"rotations": np.repeat(quaternions[:, None], 52, axis=1).astype("f4")}
    records = ours.encode(track_of(positions.astype("f4"), body=SMPLH52, channels=channels))
    sample = ours.mirror(ours.crop(records, 1, 3))
    known, live = {tag: id_ for id_, tag in enumerate(ours.vocabulary)}, LiveDecoder(ours)
    for tag in " ".join(record["token_str"] for record in sample).split():
        live.push(known[tag])
    rotations = ours.decode(sample).channels["rotations"]
    np.testing.assert_allclose(live.last.channels["rotations"][0], rotations[1], atol=1e-6)
    head = Rotation.from_quat(rotations[:, :, SMPLH52.joints.index("head")].reshape(-1, 4))
    turned = np.degrees((head[-1] * head[0].inv()).as_rotvec()[1])
    assert turned == pytest.approx(-np.degrees(2 * (turns[23] - turns[8])), abs=8)
