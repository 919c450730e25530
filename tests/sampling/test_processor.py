import re

import numpy as np
import pytest

import posetok
from motion import acted
from posetok.codec.registry import METHODS
from posetok.sampling import decode_ids

torch = pytest.importorskip("torch")
torch.set_num_threads(1)

from posetok.sampling import PoseLogitsProcessor  # noqa: E402

COMPACT = posetok.grammar("compact")


def generate(tokenizer, processor, prompts, **options):
    """What an untrained model writes after each prompt, up to its end token, with the prompt."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 1, "vocab_size": len(tokenizer) + 5}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **ends, bos_token_id=None)).eval()
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    rows = model.generate(**inputs, logits_processor=[processor], max_length=1024, **options)
    assert all(tokenizer.eos_token_id in row for row in rows)
    return rows


def allowed_after(tokenizer, prompt, **options):
    processor = PoseLogitsProcessor(COMPACT, tokenizer, **options)
    scores = processor(torch.tensor([tokenizer.encode(prompt)]), torch.zeros(1, len(tokenizer)))
    return set(tokenizer.convert_ids_to_tokens(scores[0].isfinite().nonzero()[:, 0].tolist()))


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("curvature", "fit")])
def test_a_padded_batch_gives_whole_windows_after_any_prompt(tokenizer_for, method):
    tokenizer, first, second = tokenizer_for(method), *posetok.encode(acted(2, 8), method=method)
    begun = f"run {first} {second.rpartition(' ')[0]} "
    processor = PoseLogitsProcessor(posetok.grammar(method), tokenizer, max_windows=2)
    rows = generate(tokenizer, processor, ["walk", begun], do_sample=True)
    fresh, continued = (decode_ids(row, tokenizer) for row in rows)
    assert len(fresh) in (1, 2) and len(continued) == 2 and np.isfinite(fresh).all()
    np.testing.assert_array_equal(continued[0], posetok.decode(first)[0])


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3, "num_return_sequences": 3}, {"no_repeat_ngram_size": 1, "do_sample": True}],
)
def test_beams_and_other_processors(tokenizer_for, options):
    tokenizer = tokenizer_for("compact")
    processor = PoseLogitsProcessor(COMPACT, tokenizer, min_windows=2, max_windows=2)
    for prompt in "walk", "run fast":  # one processor serves both calls
        for row in generate(tokenizer, processor, [prompt], **options):
            assert len(decode_ids(row, tokenizer)) == 2


def test_it_ends_only_between_windows_and_outside_agent_tags(tokenizer_for):
    tokenizer, window = tokenizer_for("compact"), posetok.encode(acted(1, 8)[0], method="compact")
    header = window.split()[0]
    for prompt, options, expected in (
        ("walk", {}, {header, "<agent>"}),
        (f"{window} <eos>", {}, {header, "<agent>"}),
        ("walk <agent>", {}, {header}),
        (f"walk {window}", {}, {header, "<agent>", "<eos>"}),
        (f"walk {window}", {"min_windows": 2}, {header, "<agent>"}),
        (f"walk {window} ", {"max_windows": 1, "end_ids": [4, 5]}, {"walk", "run"}),
        (f"<agent> {window}", {}, {header, "</agent>"}),
        (f"<agent> {window}", {"max_windows": 1}, {"</agent>"}),
        (f"<agent> {window} </agent>", {}, {header, "<agent>", "<eos>"}),
    ):
        assert allowed_after(tokenizer, prompt, **options) == expected
    inside = allowed_after(tokenizer, f"<agent> {header}")
    assert inside and all(re.fullmatch(r"<r_hip_d_\d+>", token) for token in inside)


def test_mistakes_are_named(tokenizer_for):
    tokenizer = tokenizer_for("compact")
    with pytest.raises(posetok.DataError, match="its token 2, <nose_d_1>, is not allowed"):
        allowed_after(tokenizer, "walk <compact1_w8> <nose_d_1>")
    with pytest.raises(posetok.UsageError, match="export tokenizer"):
        PoseLogitsProcessor(posetok.grammar("fit"), tokenizer)
    with pytest.raises(posetok.UsageError, match="resize_token_embeddings"):
        PoseLogitsProcessor(COMPACT, tokenizer)(torch.tensor([[4]]), torch.zeros(1, 7))
