"""Chat rows, described rows, and prompts that begin as the training ids do."""

import json
import re

import numpy as np
import pytest
from tokenizers import AddedToken, processors
from transformers import AutoTokenizer

import posetok as api
from demo_motion import acted
from megatron_files import read_documents
from posetok.export.corpus import with_sides_swapped

TEMPLATE = (
    "{% for m in messages %}<bos>{{ m.role }}\n{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant\n{% endif %}"
)
HEADER = "<motion1_h36m17_w8> <pelvis_start> "


@pytest.fixture(scope="module")
def root(posetok, tiny_base, tmp_path_factory):
    """A run, a caption for one of its clips, and a chat tokenizer with a start token."""
    root = tmp_path_factory.mktemp("chat")
    walks, waves = acted("walk", 64, 0), acted("wave left hand", 104, 0)
    np.save(root / "walks.npy", walks)
    np.save(root / "both.npy", np.concatenate([walks - walks[-1, 0] * (1, 0, 1), waves]))
    flags = ["--units=m", "--up=+y", "--fps=30", "--method=motion", "--workers=1"]
    posetok("run", *root.glob("*.npy"), "--output-dir", root / "run", *flags)
    (root / "c.csv").write_text("video_id,text\nwalks,off to the left.\n")
    base = AutoTokenizer.from_pretrained(tiny_base, chat_template=TEMPLATE)
    base.add_special_tokens({"bos_token": "<bos>"})
    start = [("<bos>", base.bos_token_id)]
    base.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, start)
    base.save_pretrained(root / "base")
    posetok(
        "export", "tokenizer", root / "run", "--base", root / "base", "--output-dir", root / "t"
    )
    return root


@pytest.fixture(scope="module")
def tokenizer(root):
    return AutoTokenizer.from_pretrained(root / "t")


@pytest.fixture
def export(posetok, root, tmp_path):
    def rows(*flags, code=0):
        flags = [*flags, "--output-dir", tmp_path / "d", "--overwrite", "--workers=1"]
        said = posetok("export", "text", root / "run", *flags, code=code)
        lines = [] if code else (tmp_path / "d/train.jsonl").read_text().splitlines()
        return said if code else list(map(json.loads, lines))

    return rows


def test_rule_captions_stand_beside_the_users_and_are_marked(export, root):
    rows = export("--describe", "--captions", root / "c.csv", "--mirror")
    assert [
        (row["captioned_by"], row["mirrored"]) for row in rows if row["video_id"] == "walks"
    ] == [(author, mirrored) for author in ("user", "rule") for mirrored in (False, True)]
    both, image = (row["caption"] for row in rows if row["video_id"] == "both")
    assert re.search("(walks|steps).*waves the left hand", both)
    assert image == with_sides_swapped(both)
    assert export("--describe", "--seed", 1) != export("--describe") == export("--describe")


def test_each_part_has_its_own_true_caption(export):
    rows = [row for row in export("--describe", "--max-tokens", 200) if row["video_id"] == "both"]
    assert [(row["part"], row["parts"]) for row in rows] == [
        (number + 1, len(rows)) for number in range(len(rows))
    ]
    assert "hand" not in rows[0]["caption"] and "left hand" in rows[-1]["caption"]
    assert not re.search("walks|steps", rows[-1]["caption"])


@pytest.mark.parametrize("spare", [-1, 0])
def test_a_little_too_long_gives_two_halves_and_no_scrap(export, root, spare):
    (whole,) = export("--captions", root / "c.csv")
    limit = len(whole["text"].split()) + 1 + spare
    rows = export("--captions", root / "c.csv", "--max-tokens", limit)
    windows = [round((row["end"] - row["start"]) * 30 / 8) for row in rows]
    assert windows == [8] if spare == 0 else windows in ([3, 5], [4, 4])


def test_chat_rows_fit_start_at_keyframes_and_begin_as_their_prompts(export, root, tokenizer):
    flags = ["--captions", root / "c.csv", "--describe", "--tokenizer", root / "t"]
    rows = export("--chat", *flags, "--max-tokens", 330)
    assert {row["task"] for row in rows} == {"text_to_motion", "motion_to_text", "continue_motion"}
    for row in rows:
        asked, answer = (message["content"] for message in row["messages"])
        if row["task"] == "text_to_motion":
            assert asked == f"Show this motion: {row['caption']}" and answer.startswith(HEADER)
        elif row["task"] == "motion_to_text":
            assert asked.startswith(f"Describe this motion: {HEADER}") and answer == row["caption"]
        else:
            assert asked.startswith(f"Continue this motion: {HEADER}") and answer.startswith(HEADER)
            first, second = (api.decode(text) for text in (asked, answer))
            assert (len(first) + len(second)) * 8 == round((row["end"] - row["start"]) * 30)
            np.testing.assert_allclose(first[-1, -1, :, 1], second[0, 0, :, 1], atol=0.1)
        ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
        prompt = tokenizer.apply_chat_template(
            row["messages"][:1], add_generation_prompt=True, return_dict=False
        )
        assert ids[: len(prompt)] == prompt and len(ids) <= 330


@pytest.mark.parametrize("gap", [" ", "\n", ":\n\n"])
def test_megatron_text_and_a_prompt_begin_alike(export, posetok, root, tokenizer, tmp_path, gap):
    flags = ["--captions", root / "c.csv", "--template", f"{{caption}}{gap}{{motion}}"]
    (row,) = export(*flags)
    flags += ["--tokenizer", root / "t", "--output-prefix", tmp_path / "p"]
    posetok("export", "megatron", root / "run", *flags)
    (ids,) = read_documents(tmp_path / "p")
    assert ids == tokenizer.encode(row["text"] + "<eos>") and ids[0] == tokenizer.bos_token_id
    for prompt in map(tokenizer.encode, [row["caption"], row["caption"] + gap, row["text"] + " "]):
        assert ids[: len(prompt)] == prompt


def test_sampling_allows_the_space_that_training_had(tokenizer):
    torch = pytest.importorskip("torch")
    from posetok.sampling import PoseLogitsProcessor

    guide = PoseLogitsProcessor(api.Tokenizer("motion"), tokenizer)
    *prompt, space, header = tokenizer.encode("go " + HEADER.split()[0])
    for ids, expected in (prompt, [True, True]), ([*prompt, space], [False, True]):
        scores = guide(torch.tensor([ids]), torch.zeros(1, len(tokenizer)))
        assert scores[0, [space, header]].isfinite().tolist() == expected


def test_what_cannot_work_is_refused(export, posetok, make_run, root, tmp_path):
    assert "Leave out --template" in export("--chat", "--template", "{motion}", code=2)
    assert "a {caption}" in export("--describe", "--template", "{motion}", code=2)
    flags = ["--describe", "--output-dir", tmp_path / "d"]
    assert "--method motion" in posetok("export", "text", make_run({"v": [0]}), *flags, code=2)
    old = AutoTokenizer.from_pretrained(root / "base")
    old.add_tokens([AddedToken(tag, lstrip=True) for tag in api.Tokenizer("motion").vocabulary])
    old.save_pretrained(tmp_path / "old")
    assert "new line" in export("--chat", "--describe", "--tokenizer", tmp_path / "old", code=1)
    flags = ["--base", tmp_path / "old", "--output-dir", tmp_path / "new"]
    posetok("export", "tokenizer", root / "run", *flags)
    assert export("--chat", "--describe", "--tokenizer", tmp_path / "new")
    assert AutoTokenizer.from_pretrained(tmp_path / "new").get_vocab() == old.get_vocab()


@pytest.mark.filterwarnings("ignore")
def test_trls_trainer_takes_the_rows_as_they_are(export, root, tmp_path):
    datasets, trl = map(pytest.importorskip, ["datasets", "trl"])
    from transformers import LlamaConfig, LlamaForCausalLM

    from posetok.sampling import init_embeddings

    rows, tokenizer = export("--chat", "--describe"), AutoTokenizer.from_pretrained(root / "t")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=258, num_hidden_layers=1, **sizes))
    init_embeddings(model, tokenizer, api.Tokenizer.load(root / "run"))
    before = model.lm_head.weight.detach().clone()
    options = {"max_steps": 1, "per_device_train_batch_size": 2, "save_strategy": "no"}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(tmp_path / "model"), use_cpu=True, bf16=False, report_to=[], **options),
        train_dataset=datasets.load_dataset(str(tmp_path / "d"), cache_dir=tmp_path / "c")["train"],
        processing_class=tokenizer,
    )
    for row, ids in zip(rows, trainer.train_dataset["input_ids"], strict=True):
        prompt = tokenizer.apply_chat_template(
            row["messages"][:1], add_generation_prompt=True, return_dict=False
        )
        answer = tokenizer.encode(row["messages"][1]["content"], add_special_tokens=False)
        assert ids[: len(prompt) + len(answer) + 1] == [*prompt, *answer, tokenizer.eos_token_id]
    assert np.isfinite(trainer.train().training_loss) and (model.lm_head.weight != before).any()
