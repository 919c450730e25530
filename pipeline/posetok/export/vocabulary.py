"""What every export says of its tokens, and the exports that need only a Tokenizer."""

import json
import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from posetok.body.body import FPS, Body
from posetok.codec.decoder import decode_text
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN, Grammar
from posetok.errors import DataError, UsageError, import_extra, named
from posetok.store.jsonl import parse_json
from posetok.store.output import Figures, Published, ValidationFailed, publish_export
from posetok.tokenizer import Tokenizer

ONNX_TOLERANCE_M = 1e-4

MAX_WIDTH = 32_768
# A row is a sum of parts, with these shares of its square.
_PLACE, _JOINT, _ROLE, _OWN = 0.7, 0.22, 0.07, 0.01
# Waves of many lengths, so that a model can tell both neighbours and far places apart.
_SHORTEST_M, _LONGEST_M = 0.04, 0.6
_BLOCK_ROWS = 1024
_SPECIAL = "additional_special_tokens"
# In the tokenizer's config, which goes wherever the tokenizer is saved: the bodies' tables.
_BODIES = "posetok_bodies"

ORDINARY_TEXTS = (
    "A person walks forward, turns left and sits down.",
    "  Leading spaces,\ttabs\n\nand a trailing one ",
    "if x < 3 and y > 4: print('<b>agent</b>', pelvis_x_12, <unknown_tag_7>)",
    "Ça va? Người đi bộ, 人が歩く, человек идёт 🚶 3.14",
)


def publish(
    tokenizer: Tokenizer,
    sidecar: Path,
    about: dict[str, Any],
    choices: tuple[object, ...] | None,
    write: Callable[[Path], Figures],
    overwrite: bool,
) -> Published:
    """Have `write` fill and check a folder, and move its files beside a sidecar.

    It replaces unasked an export of the same tokens and `choices`. None makes all exports alike.
    """
    grammar, table = tokenizer.grammar, tokenizer.table()
    description = {
        "posetok_version": version("posetok"),
        "grammar": grammar.name,
        "joints": grammar.body.joints,
        "parents": grammar.body.parents,
        "quantisation": grammar.quantisation(),
        "interpolation": "pchip",
        "window_frames": grammar.window_frames,
        "fps": FPS,
        "pose_tokens": len(grammar.vocabulary),
        # An export that reads no run has only these settings.
        "recipe": {
            "window": table["window"],
            "tokens": table["tokens"] | {"body": grammar.body.name},
        },
        "pose_tokenizer": table,
    }
    parts = [grammar.name, grammar.window_frames, grammar.body.digest, grammar.rotations, choices]
    origin = "" if choices is None else xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())
    return publish_export(sidecar, description | about, write, origin, overwrite)


def _write_vocab(path: Path, grammar: Grammar) -> Figures:
    path.write_text("\n".join([*grammar.vocabulary, ""]), encoding="utf-8")
    return {"pose_tokens": len(grammar.vocabulary)}


def export_vocab(tokenizer: Tokenizer, output_dir: Path, overwrite: bool) -> Published:
    def write(folder: Path) -> Figures:
        return _write_vocab(folder / "pose_vocab.txt", tokenizer.grammar)

    sidecar = output_dir / "posetok_vocab.json"
    return publish(tokenizer, sidecar, {"export": "vocab"}, (), write, overwrite)


def embeddings(grammar: Grammar, width: int) -> NDArray[np.float32]:
    """(vocabulary, width) rows, with a mean square of about 1, in which near poses are near."""
    if not 1 <= width <= MAX_WIDTH:
        raise UsageError(f"the width must be 1 to {MAX_WIDTH:,}, got {width}")
    joints, roles, places = grammar.meanings()
    waves, by_joint, by_role, own = map(np.random.default_rng, range(4))
    directions = waves.standard_normal((3, width))
    directions /= np.linalg.norm(directions, axis=0)
    frequencies = directions / np.geomspace(_SHORTEST_M, _LONGEST_M, width)
    # Each joint shifts the waves its own way, so that only its own places are near each other.
    phases = waves.uniform(0, 2 * np.pi, (joints.max() + 2, width))
    joint_rows = np.sqrt(_JOINT) * by_joint.standard_normal((joints.max() + 2, width))
    role_rows = np.sqrt(_ROLE) * by_role.standard_normal((roles.max() + 1, width))

    rows = np.empty((len(joints), width), np.float32)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        owners = joints[block] + 1
        part = np.sqrt(2 * _PLACE) * np.cos(places[block] @ frequencies + phases[owners])
        # A token without a place has only its own part to set it apart.
        has_place = places[block].any(axis=1) | (owners > 0)
        noise = own.standard_normal(part.shape)
        part = np.where(has_place[:, None], part + np.sqrt(_OWN) * noise, np.sqrt(_PLACE) * noise)
        rows[block] = part + joint_rows[owners] + role_rows[roles[block]]
    return rows


def export_embeddings(
    tokenizer: Tokenizer, output_dir: Path, width: int, overwrite: bool
) -> Published:
    def write(folder: Path) -> Figures:
        np.save(folder / "embeddings.npy", embeddings(tokenizer.grammar, width))
        return _write_vocab(folder / "embeddings_vocab.txt", tokenizer.grammar) | {"width": width}

    sidecar = output_dir / "posetok_embeddings.json"
    return publish(tokenizer, sidecar, {"export": "embeddings"}, (width,), write, overwrite)


def export_onnx(tokenizer: Tokenizer, output_dir: Path, overwrite: bool) -> Published:
    from posetok.codec.onnx import OPSET, PAD_ID, decoder_model, onnx, padded

    grammar, runtime = tokenizer.grammar, import_extra("onnxruntime", "onnx")
    model, shape = decoder_model(grammar), f"{grammar.window_frames}, {len(grammar.body.joints)}, 3"

    def write(folder: Path) -> Figures:
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, graph := folder / "decoder.onnx")
        _write_vocab(folder / "decoder_vocab.txt", grammar)
        session = runtime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        windows = grammar.sample_windows(32)
        poses, valid = session.run(None, {"ids": padded(windows)})
        error = float(np.abs(poses - decode_text(map(grammar.text, windows)).poses).max())
        if not (valid.all() and error <= ONNX_TOLERANCE_M):
            raise ValidationFailed(f"ONNX Runtime differs from posetok.decode by {error:g} m")
        return {"windows_compared": len(windows), "max_difference_m": error}

    about = {
        "export": "onnx",
        "opset": OPSET,
        "pad_id": PAD_ID,
        "inputs": {"ids": "int64 (batch, length): line numbers in decoder_vocab.txt, from 0"},
        "outputs": {
            "poses": f"float32 (batch, {shape}) in metres; NaN unless valid",
            "valid": "bool (batch,): the row is one well-formed window",
        },
    }
    return publish(tokenizer, output_dir / "posetok_onnx.json", about, (), write, overwrite)


def export_tokenizer(
    tokenizers: Sequence[Tokenizer], base: str, output_dir: Path, overwrite: bool = False
) -> Published:
    """Add the tokens of each of `tokenizers` to the Hugging Face tokenizer `base`."""
    original, sidecar = load_tokenizer(base), output_dir / "posetok_tokenizer.json"
    tags = list(dict.fromkeys(tag for each in tokenizers for tag in each.vocabulary))
    bodies = dict.fromkeys([*bodies_of(original), *(each.body for each in tokenizers)])
    tables = [body.table() for body in bodies if not body.is_built_in]

    def write(folder: Path) -> Figures:
        merged, token = load_tokenizer(base), import_extra("tokenizers", "tokenizer").AddedToken
        # A tag takes in the space after it. The space before it may be the end of a prompt, whose
        # ids must not change with what follows. A tag that the base has keeps its id.
        merged.add_tokens(
            [token(tag, rstrip=True, normalized=False, special=False) for tag in tags]
        )
        merged.save_pretrained(folder)
        _mend_configs(folder, set(tags), {_BODIES: json.dumps(tables)} if tables else {})
        saved = load_tokenizer(str(folder))
        figures, *_ = [validate_tokenizer(saved, each, original) for each in tokenizers]
        is_kept = sidecar.exists() and not overwrite
        if is_kept and (moved := _moved_ids(load_tokenizer(str(output_dir)), saved)):
            raise UsageError(
                f"{output_dir} holds a tokenizer for another base or setting: {len(moved)} of its "
                f"tokens, such as {moved[0]!r}, would lose their ids, and models trained with it "
                "their meaning. Use a folder for each, or give --overwrite"
            )
        return figures | {"pose_tokens": len(tags)}

    about = {"export": "tokenizer", "base": base}
    return publish(tokenizers[0], sidecar, about, None, write, overwrite)


def bodies_of(tokenizer: Any) -> list[Body]:
    """The bodies whose tokens a Hugging Face tokenizer was given, but for the built-in ones."""
    tables = getattr(tokenizer, "init_kwargs", {}).get(_BODIES, "[]")
    return list(map(Body.from_table, json.loads(tables)))


def load_tokenizer(name_or_dir: str) -> Any:
    transformers = import_extra("transformers", "tokenizer")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_dir, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise DataError(
            f"{name_or_dir} is neither a tokenizer's folder nor a name on the Hugging Face hub "
            f"that can be loaded from here: {error}"
        ) from error
    if not getattr(tokenizer, "is_fast", False):
        raise DataError(f"{name_or_dir} is not a fast tokenizer: use one with a tokenizer.json")
    return tokenizer


def _configs(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in folder / "tokenizer_config.json", folder / "special_tokens_map.json":
        if path.exists():
            with named(path):
                yield path, parse_json(path.read_bytes())


def _mend_configs(folder: Path, tags: set[str], added: dict[str, str]) -> None:
    """Transformers 5 reads the names of version 4, but saves under new ones, on which 4 fails."""
    for path, config in _configs(folder):
        config |= added if path.stem == "tokenizer_config" else {}
        listed = config.pop(_SPECIAL, None) or []
        if isinstance(config.get("extra_special_tokens"), list):
            listed += [token for token in config.pop("extra_special_tokens") if token not in listed]
        # A pose tag on this list would be made special again.
        if listed := [token for token in listed if _text(token) not in tags]:
            config[_SPECIAL] = listed
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _text(token: str | dict[str, Any]) -> str:
    """A config gives a token as its text, or as an object that holds the text."""
    return token["content"] if isinstance(token, dict) else token


def _moved_ids(before: Any, after: Any) -> list[str]:
    return sorted(token for token, _ in before.get_vocab().items() - after.get_vocab().items())


def validate_tokenizer(tokenizer: Any, ours: Tokenizer, base: Any | None) -> Figures:
    """Raise ValidationFailed with every fault. Without `base`, ordinary text is not compared."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    tags, known = ours.vocabulary, tokenizer.get_vocab()
    faults = []
    present = [tag for tag in tags if tag in known]
    present_ids = [known[tag] for tag in present]
    if missing := [tag for tag in tags if tag not in known]:
        faults.append(f"{len(missing)} tags, such as {missing[0]}, have no id and fall into pieces")
    for separator, how in (" ", "with spaces between them"), ("", "with no spaces"):
        if (ids := encode(separator.join(present))) != present_ids:
            faults.append(f"{len(present)} tags {how} give {len(ids)} ids, not each its own")
            break
    kept = tokenizer.decode(present_ids, skip_special_tokens=True).count("<")
    special = set(tokenizer.all_special_tokens).intersection(tags)
    if erased := max(len(present) - kept, len(special)):
        faults.append(f"{erased} tags are special, so skip_special_tokens=True erases them")

    windows = ours.grammar.sample_windows(8)
    text = " ".join(f"{AGENT_OPEN} {ours.grammar.text(ids)} {AGENT_CLOSE}" for ids in windows)
    back = ours.decode(tokenizer.decode(encode(text), skip_special_tokens=True), strict=False)
    if not np.array_equal(back.poses, ours.decode(text).poses, equal_nan=True):
        faults.append("text -> ids -> text does not give the same poses")
    figures = {"vocabulary_size": max(known.values()) + 1, "pose_tokens": len(tags)}

    if base is not None:
        if moved := _moved_ids(base, tokenizer):
            faults.append(f"{len(moved)} tokens of the base, such as {moved[0]!r}, changed id")
        texts = [*ORDINARY_TEXTS, " and ".join(sorted(set(base.all_special_tokens) - set(tags)))]
        if changed := [text for text in texts if tokenizer.encode(text) != base.encode(text)]:
            faults.append(f"ordinary text is not encoded as by the base: {changed[0]!r}")
        figures["added_tokens"] = len(known.keys() - base.get_vocab().keys())
    if faults:
        raise ValidationFailed("\n- ".join(["the tokenizer is not fit for pose tokens:", *faults]))
    return figures


class TagTable:
    """From tags to ids by a 64-bit hash of each tag, with no loop over the tags."""

    def __init__(self, tags: Sequence[str], ids: NDArray[Any]) -> None:
        words = math.ceil(max(map(len, tags)) / 8)
        self._masks = (np.tri(8 * words + 1, 8 * words, -1, "u1") * 255).view("u8")  # by length
        self._factors = np.full(words, 0x9E3779B97F4A7C15, np.uint64).cumprod()  # all odd
        order = (hashes := self._hashed(" ".join(tags))).argsort()
        self._hashes, self._ids = hashes[order], ids[order]
        assert np.diff(self._hashes).all()
        self._rows = np.zeros(1 << 20, np.int32)  # by a hash's first bits
        self._rows[self._hashes >> 44] = np.arange(len(tags))

    def _hashed(self, text: str) -> NDArray[np.uint64]:
        width = self._masks[0].nbytes
        data = np.frombuffer(text.encode() + bytes(width), np.uint8)
        starts = np.flatnonzero(data == ord("<"))
        words = np.ndarray(len(text), f"V{width}", data, strides=1)[starts].view("u8")
        words &= self._masks.take(np.diff(starts, append=len(text) + 1) - 1, 0, mode="clip").ravel()
        return (words ^ words >> 32).reshape(len(starts), -1) @ self._factors

    def look_up(self, text: str) -> NDArray[Any]:
        """`text` is tags with single spaces between."""
        hashes = self._hashed(text)
        rows = self._rows.take((hashes >> 44).view(np.int64))
        shared = np.flatnonzero(self._hashes.take(rows) != hashes)  # their first bits with another
        rows[shared] = np.searchsorted(self._hashes[:-1], hashes[shared])
        for index in shared[self._hashes[rows[shared]] != hashes[shared]]:
            raise DataError(f"the run holds {text.split()[index]:.40}, which is no pose token")
        return self._ids.take(rows)


class TokenizerIds:
    """The ids that a saved tokenizer gives to a run's pose tags and to the prose around them."""

    def __init__(self, folder: Path, ours: Tokenizer, run: Path) -> None:
        self.folder, self._ours, self._run = folder.absolute(), ours, run
        command = ["posetok", "export", "tokenizer", str(run), "--base", str(folder)]
        self.remedy = f"`{shlex.join(command)} --output-dir NEW` mends it, and keeps every id"
        # `tokenizers` alone reads the folder: importing transformers takes seconds.
        tokenizers, path = import_extra("tokenizers", "tokenizer"), folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the only type that the library raises
            raise DataError(f"{path} cannot be read ({error}). {self.remedy}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        # The first version of a grammar lacks the later tokens, and so may its tokenizer.
        core = ours.grammar.core_size
        self.tags = ours.vocabulary[: core if ours.tokens.grammar_version == 1 else None]
        self.tag_ids = ids = list(map(self._tokenizer.token_to_id, self.tags))
        if None in ids:
            cause = "" if None in ids[:core] else ", which an earlier posetok did not have"
            raise DataError(
                f"the tokenizer in {folder} lacks {ids.count(None)} of this run's pose tokens, "
                f"such as {self.tags[ids.index(None)]}{cause}. {self.remedy}"
            )
        self.size = max(self._tokenizer.get_vocab_size(), max(ids) + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerIds, (self.folder, self._ours, self._run)

    @cached_property
    def table(self) -> TagTable:
        return TagTable(self.tags, np.array(self.tag_ids, np.int32))

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a prompt."""
        ids = self._tokenizer.encode(self.tags[-1]).ids
        return ids[: ids.index(self.tag_ids[-1])]

    def framing(self, chat: bool) -> int:
        """How many tokens a trainer adds: a start and an end token, or a chat's template."""
        if chat and self.prose_ids("a\n", "")[0] != self.encode("a\n"):
            raise DataError(
                f"in the tokenizer in {self.folder}, a pose token takes in the new line before "
                f"it, so a model would not be prompted as it was trained. {self.remedy}"
            )
        if chat and (theirs := load_tokenizer(str(self.folder))).chat_template:
            messages = [{"role": role, "content": "a"} for role in ("user", "assistant")]
            return len(self.encode(theirs.apply_chat_template(messages, tokenize=False)))
        return len(self.start_ids) + 1

    @cached_property
    def special(self) -> re.Pattern[str]:
        """Matches the tokens that steer a model, which a caption must not become."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        words = [re.escape(token.content) for token in added if token.special]
        return re.compile("|".join(sorted(words, key=len, reverse=True)) or "(?!)")

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def prose_ids(self, before: str, after: str) -> tuple[list[int], list[int]]:
        """The ids of the text on each side of a motion."""
        # A tokenizer may treat a text's start, or the space before a tag, in a way of its own.
        ids = self.encode(before + self.tags[-1] + after)
        at = ids.index(self.tag_ids[-1])
        return ids[:at], ids[at + 1 :]

    def end_token(self, chosen: str | None) -> tuple[str, int]:
        """The token that ends a document, and its id."""
        stated = (config.get("eos_token") for _, config in _configs(self.folder))
        if not (token := _text(chosen or next(filter(None, stated), ""))):
            raise UsageError(f"the tokenizer in {self.folder} has no eos_token. Give --eod-token")
        id_ = self._tokenizer.token_to_id(token)
        if id_ is None or id_ in self.tag_ids:
            what = f"not a token of {self.folder}" if id_ is None else "a pose token"
            raise UsageError(f"{token!r} is {what}. Give another --eod-token")
        return token, id_
