"""Pickled .npy and torch files: equal to what the real loaders give, and never executed."""

import io
import pickle
import subprocess
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from posetok.errors import DataError
from posetok.readers import containers
from posetok.readers.containers import open_arrays
from track_files import MOTION, OTHER, npy, read_all, read_one


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def save(torch, tmp_path):
    def save(value, **options):
        torch.save(value, tmp_path / "clip.pt", **options)
        return tmp_path / "clip.pt"

    return save


def pickled_npy(folder, data):
    header = io.BytesIO()
    fields = {"descr": "|O", "fortran_order": False, "shape": ()}
    np.lib.format.write_array_header_1_0(header, fields)
    (folder / "clip.npy").write_bytes(header.getvalue() + data)
    return folder / "clip.npy"


def rewrite(path, ending, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith(ending) else data)
    return path


class Touch:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
def test_pickled_dicts_of_any_numpy_age(tmp_path, protocol):
    arrays = {"c": MOTION, "f": np.asfortranarray(OTHER), "big": np.array([2**62 + 1]), "no": []}
    rest = {"text": ["a"], "names": np.array(["a"]), "n": np.float32(2), "set": {"a"}, (1, 2): None}
    content = {"nested": {np.int64(7): OrderedDict(arrays)}, "list": MOTION.tolist(), **rest}
    path = pickled_npy(tmp_path, pickle.dumps(np.array(content), protocol))
    with open_arrays(path) as found:
        assert list(found) == ["nested.7.c", "nested.7.f", "nested.7.big", "list"]
        for name in ("c", "f", "big"):
            assert_array_equal(found[f"nested.7.{name}"].read(), arrays[name], strict=True)
    assert_array_equal(read_one(path, key="list").positions, MOTION)


def test_a_pickled_dict_inside_an_npz(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", positions={"S1": {"walk": MOTION, "sit": OTHER}})
    assert_array_equal(read_one(tmp_path / "a.npz", key="positions/S1/sit").positions, OTHER)


def test_a_pickled_npy_runs_nothing(tmp_path):
    marker = tmp_path / "marker"
    path = npy(tmp_path, {"joints": MOTION, "extra": Touch(marker)})
    with pytest.raises(DataError, match=r"names 'pathlib\S*touch'"):
        read_one(path)
    assert not marker.exists()
    np.load(path, allow_pickle=True)
    assert marker.exists()


def test_a_torch_file_runs_nothing(torch, save, tmp_path):
    marker = tmp_path / "marker"
    path = save({"joints": torch.tensor(MOTION), "extra": Touch(marker)})
    with pytest.raises(DataError, match="getattr"):
        read_one(path)
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


def test_a_named_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("thing = 1")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DataError, match=r"planted\.thing"):
        read_one(pickled_npy(tmp_path, b"\x80\x02cplanted\nthing\n."))
    assert "planted" not in sys.modules


def test_small_pickles_cannot_ask_for_much(tmp_path):
    doubled, loop = [1.0], []
    for _ in range(7):
        doubled = [doubled] * 100
    loop.append({"again": loop})
    for value in (doubled, loop):
        with pytest.raises(DataError, match="limit"):
            read_one(npy(tmp_path, {"a": value}))
    for huge in (
        b"X\xff\xff\xff\x7f",
        b"Nr\xff\xff\xff\x7f",
        b"\x95\x07" + bytes(7) + b"Nr\xff\xff\xff\x7f.",
        b"Np2147483647\n.",
        b"\x96" + bytes(4) + b"\x01" + bytes(3),
    ):
        with pytest.raises(DataError, match=r"damaged|no numbers"):
            read_one(pickled_npy(tmp_path, b"\x80\x05" + huge))


def test_a_length_that_no_array_has(tmp_path):
    with pytest.raises(DataError, match="damaged"):
        read_one(pickled_npy(tmp_path, b"\x80\x05\x96" + bytes(7) + b"\x01"))


def test_big_endian_arrays_in_a_pickle(tmp_path):
    assert_array_equal(read_one(npy(tmp_path, {"a": MOTION.astype(">f4")})).positions, MOTION)


def test_every_dtype_and_view_equals_torch(torch, save):
    base = torch.randn(6, 5, 4, generator=torch.Generator().manual_seed(0)).abs() * 20
    names = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint64 bool"
    tensors = {"exact": torch.tensor([2**63 - 1, -(2**53) - 1])}
    for name in names.split():
        whole = base.to(getattr(torch, name))
        views = [whole, whole[2:], whole[1::2, :, 1], whole.permute(2, 0, 1), whole[3, 2, 1]]
        views += [whole[:0], whole[1].expand(3, 5, 4)]
        tensors |= {f"{name}_{index}": view for index, view in enumerate(views)}
    with open_arrays(save(tensors)) as arrays:
        assert list(arrays) == list(tensors)
        for name, tensor in tensors.items():
            expected = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            assert_array_equal(arrays[name].read(), expected.numpy(), strict=True)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("key", ["walk", "state_dict.walk", "state_dict/walk"])
def test_key_paths_with_or_without_state_dict(torch, save, wrapped, key):
    module = torch.nn.Module()
    module.walk = torch.nn.Parameter(torch.tensor(MOTION))
    module.register_buffer("sit", torch.tensor(OTHER))
    state = module.state_dict(keep_vars=True)
    path = save({"state_dict": state, "epoch": 3} if wrapped else state)
    assert_array_equal(read_one(path, key=key).positions, MOTION)


def test_bare_tensors_batches_and_numpy_inside(torch, save):
    assert_array_equal(read_one(save(torch.tensor(MOTION))).positions, MOTION)
    assert_array_equal(read_one(save({"a": MOTION})).positions, MOTION)
    tracks = read_all(save({"a": torch.tensor(np.stack([MOTION, OTHER])), "lengths": [40, 9]}))
    assert_array_equal(tracks["clip_1"].positions, OTHER[:9])


def test_torch_is_not_imported(torch, save):
    code = (
        "import sys, pathlib; from posetok.readers.suggest import describe, SourceSettings;"
        "print(next(describe(pathlib.Path(sys.argv[1]), SourceSettings())), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, save(torch.tensor(MOTION))]
    assert subprocess.check_output(command, text=True) == "array: (40, 17, 3) float32 False\n"


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("byteorder", lambda _: b"big", "big-endian"),
        ("data/0", lambda data: data[:-4], "out of its storage"),
        ("data.pkl", lambda data: data.replace(b"K(K\x11", b"K)K\x11"), "out of its storage"),
        ("data.pkl", lambda data: data.replace(b"K3K\x03", b"J\xff\xff\xff\xffK\x03"), "strides"),
        ("data.pkl", lambda data: data + b"more", "more data follows"),
    ],
)
def test_edited_torch_files_are_refused(torch, save, member, change, message):
    with pytest.raises(DataError, match=message):
        read_one(rewrite(save(torch.tensor(MOTION)), member, change))


def test_torch_files_past_the_limits_or_of_other_kinds(torch, save):
    cases = {
        "8 dimensions": torch.zeros([1] * 9),
        "1,000,000,000 elements": torch.zeros(1).expand(10**8, 17, 3),
        "ComplexFloatStorage": torch.zeros(2, dtype=torch.complex64),
        "Linear": torch.nn.Linear(1, 1),
    }
    for message, value in cases.items():
        with pytest.raises(DataError, match=message):
            read_one(save(value))
    with pytest.raises(DataError, match="legacy non-ZIP"):
        read_one(save(torch.tensor(MOTION), _use_new_zipfile_serialization=False))


def test_a_pickle_sets_no_attributes(tmp_path):
    named = b"cjoblib.numpy_pickle\nNumpyArrayWrapper\n"
    with pytest.raises(DataError, match="no numbers"):
        read_one(pickled_npy(tmp_path, named + b"(N}Vplanted\nI1\nstb."))
    for name in (b"multiarray\nscalar", b"multiarray\n_reconstruct", b"numeric\n_frombuffer"):
        path = pickled_npy(tmp_path, b"cnumpy.core." + name + b"\n(N}Vplanted\nI1\nstb.")
        with open_arrays(path) as arrays:
            assert not arrays
    assert not any("planted" in getattr(each, "__dict__", ()) for each in vars(containers).values())
