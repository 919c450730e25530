"""`posetok export tokenizer`: a Hugging Face tokenizer in which every pose tag is one id."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from posetok.body.body import Body
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.decoding.sources import named
from posetok.errors import DataError, UsageError, import_extra
from posetok.export.vocabulary import publish
from posetok.store.json_text import parse_json
from posetok.store.output import Figures, Published, ValidationFailed
from posetok.tokenizer import Tokenizer

_SPECIAL = "additional_special_tokens"
# In the tokenizer's config, which goes wherever the tokenizer is saved: the bodies' tables.
_BODIES = "posetok_bodies"

ORDINARY_TEXTS = (
    "A person walks forward, turns left and sits down.",
    "  Leading spaces,\ttabs\n\nand a trailing one ",
    "if x < 3 and y > 4: print('<b>agent</b>', pelvis_x_12, <unknown_tag_7>)",
    "Ça va? Người đi bộ, 人が歩く, человек идёт 🚶 3.14",
)


def export_tokenizer(
    tokenizers: Sequence[Tokenizer], base: str, output_dir: Path, overwrite: bool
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


class TokenizerIds:
    """The ids that a saved tokenizer gives to a run's pose tags and to the prose around them."""

    def __init__(self, folder: Path, ours: Tokenizer, run: Path) -> None:
        self.folder, self._ours, self._run = folder.absolute(), ours, run
        command = ["posetok", "export", "tokenizer", str(run), "--base", str(folder)]
        self.remedy = (
            f"`{shlex.join(command)} --output-dir NEW` makes one that fits, and keeps every id"
        )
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
