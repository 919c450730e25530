"""`posetok export tokenizer`: a Hugging Face tokenizer in which every pose tag is one id."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from posetok.codec.decoder import decode_text
from posetok.codec.grammar import AGENT_CLOSE, AGENT_OPEN
from posetok.errors import DataError, UsageError, import_extra
from posetok.export.layout import Layout
from posetok.export.publish import Figures, Published, ValidationFailed, publish

SIDECAR = "posetok_tokenizer.json"
_SPECIAL = "additional_special_tokens"

ORDINARY_TEXTS = (
    "A person walks forward, turns left and sits down.",
    "  Leading spaces,\ttabs\n\nand a trailing one ",
    "if x < 3 and y > 4: print('<b>agent</b>', pelvis_x_12, <unknown_tag_7>)",
    "Ça va? Người đi bộ, 人が歩く, человек идёт 🚶 3.14",
)


def export_tokenizer(base: str, output_dir: Path, layout: Layout, overwrite: bool) -> Published:
    original = load_tokenizer(base)

    def write(folder: Path) -> None:
        _merged(load_tokenizer(base), layout.vocabulary).save_pretrained(folder)
        _mend_configs(folder, set(layout.vocabulary))

    def validate(folder: Path) -> Figures:
        tokenizer = load_tokenizer(str(folder))
        figures = validate_tokenizer(tokenizer, layout, original)
        if (output_dir / SIDECAR).exists() and not overwrite:
            _require_same_ids(output_dir, tokenizer)
        return figures

    description = layout.description("tokenizer") | {"base": base}
    return publish(output_dir / SIDECAR, description, write, validate)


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


def _merged(tokenizer: Any, tags: list[str]) -> Any:
    added_token = import_extra("tokenizers", "tokenizer").AddedToken
    # lstrip makes the space before a tag a part of it. A tag that the base has keeps its id.
    tokenizer.add_tokens(
        [added_token(tag, lstrip=True, normalized=False, special=False) for tag in tags]
    )
    return tokenizer


def _mend_configs(folder: Path, tags: set[str]) -> None:
    for name in "tokenizer_config.json", "special_tokens_map.json":
        if (path := folder / name).exists():
            config = _for_transformers_4_and_5(json.loads(path.read_bytes()))
            # A pose tag on this list would be made special again.
            if listed := config.get(_SPECIAL):
                config[_SPECIAL] = [token for token in listed if token_text(token) not in tags]
            text = json.dumps(config, indent=2, ensure_ascii=False)
            path.write_text(text + "\n", encoding="utf-8")


def _for_transformers_4_and_5(config: dict[str, Any]) -> dict[str, Any]:
    """Version 5 reads the names of version 4, but saves under new ones, on which 4 fails."""
    if isinstance(config.get("extra_special_tokens"), list):
        listed, extra = config.get(_SPECIAL) or [], config.pop("extra_special_tokens")
        config[_SPECIAL] = listed + [token for token in extra if token not in listed]
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return config


def token_text(token: str | dict[str, Any]) -> str:
    """A token as a tokenizer's config gives it: its text, or an object that holds the text."""
    return token["content"] if isinstance(token, dict) else token


def _require_same_ids(output_dir: Path, tokenizer: Any) -> None:
    if moved := _moved_ids(load_tokenizer(str(output_dir)), tokenizer):
        raise UsageError(
            f"{output_dir} holds a tokenizer for another base or setting: {len(moved)} of its "
            f"tokens, such as {moved[0]!r}, would lose their ids, and models trained with it "
            "their meaning. Use a folder for each, or give --overwrite"
        )


def _moved_ids(before: Any, after: Any) -> list[str]:
    return sorted(token for token, _ in before.get_vocab().items() - after.get_vocab().items())


def validate_tokenizer(tokenizer: Any, layout: Layout, base: Any | None) -> Figures:
    """Raise ValidationFailed with every fault. Without `base`, ordinary text is not compared."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    tags, known = layout.vocabulary, tokenizer.get_vocab()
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

    windows = layout.grammar.sample_windows(8)
    text = " ".join(f"{AGENT_OPEN} {layout.grammar.text(ids)} {AGENT_CLOSE}" for ids in windows)
    ids = encode(text)
    back = decode_text(tokenizer.decode(ids, skip_special_tokens=True), strict=False)
    if not np.array_equal(back.poses, decode_text(text).poses):
        faults.append("text -> ids -> text does not give the same poses")
    figures: Figures = {
        "vocabulary_size": max(known.values()) + 1,
        "pose_tokens": len(tags),
        "sample_tags": len(text.split()),
        "sample_ids": len(ids),
        "windows_with_the_same_poses": len(back),
    }

    if base is not None:
        if moved := _moved_ids(base, tokenizer):
            faults.append(f"{len(moved)} tokens of the base, such as {moved[0]!r}, changed id")
        texts = [*ORDINARY_TEXTS, " and ".join(sorted(set(base.all_special_tokens) - set(tags)))]
        if changed := [text for text in texts if tokenizer.encode(text) != base.encode(text)]:
            faults.append(f"ordinary text is not encoded as by the base: {changed[0]!r}")
        figures["added_tokens"] = len(known.keys() - base.get_vocab().keys())
        figures["ordinary_texts_encoded_as_before"] = len(texts)
    if faults:
        raise ValidationFailed("\n- ".join(["the tokenizer is not fit for pose tokens:", *faults]))
    return figures
