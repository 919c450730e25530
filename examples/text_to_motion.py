"""From a sentence to a .glb file: tokenize motion, caption it, train a small model, and sample.

Without --tracks it makes its own demo motion. Flags that it does not know go to `posetok run`,
for example: --tracks clips/ --source bvh --model HuggingFaceTB/SmolLM2-135M
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import posetok
from demo_motion import write_corpus
from posetok.sampling import PoseLogitsProcessor, init_embeddings

ROW_TOKENS, ROWS_A_STEP, TEMPERATURE = 600, 4, 0.5
ASKING = "Show this motion: "  # as the chat rows do
# For a tokenizer that has no chat template of its own.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
)
PROMPTS = ["A person walks forward.", "A person runs forward.", "A person waves the left hand."]

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--tracks", type=Path, help="a file or a folder of motion")
parser.add_argument("--captions", type=Path, help="a table of video_id and text, if you have one")
parser.add_argument("--model", help="a pretrained language model to start from")
parser.add_argument("--layers", type=int, default=3, help="a pretrained model keeps its first ones")
parser.add_argument("--steps", type=int, default=1200, help="of training")
parser.add_argument("--prompt", action="append", help="may be given several times")
parser.add_argument("--samples", type=int, default=10, help="of each prompt")
parser.add_argument("--windows", type=int, help="the most that a sample has; 5 seconds' worth")
parser.add_argument("--output-dir", type=Path, default=Path("outputs/example"))
options, run_flags = parser.parse_known_args()
out = options.output_dir
transformers.set_seed(0)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def command(*words: object) -> None:
    if status := subprocess.call([sys.executable, "-P", "-m", "posetok", *map(str, words)]):
        sys.exit(status)


# 1. Tokenize the motion, and write chat rows with captions that rules make from it.
if options.tracks is None:
    write_corpus(out / "demo")
    options.tracks = out / "demo"
    run_flags += ["--units", "m", "--up", "+y", "--fps", "30"]
run_flags = ["--method", "motion", "--detail", "coarse", *run_flags]
run_flags += ["--overwrite", "--prune"]  # an earlier example may have had other tracks
inputs = ["--input-dir", options.tracks] if options.tracks.is_dir() else [options.tracks]
command("run", *inputs, "--output-dir", out / "tokens", *run_flags)
pose_tokenizer = posetok.Tokenizer.load(out / "tokens")
flags = ["--describe", "--chat", "--max-tokens", ROW_TOKENS, "--overwrite"]
flags += ["--captions", options.captions] if options.captions else []
with suppress(posetok.UsageError):  # the two sides of some bodies differ
    pose_tokenizer.require_mirror()
    flags.append("--mirror")
command("export", "text", out / "tokens", *flags, "--output-dir", out / "text")
with open(out / "text/train.jsonl", encoding="utf-8") as file:
    rows = [row for row in map(json.loads, file) if row["task"] == "text_to_motion"]

# 2. Extend a tokenizer: the pretrained model's, or one that is made from the captions.
if not options.model:
    words = Tokenizer(models.BPE())
    words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    words.train_from_iterator(
        (f"user\n{ASKING}{row['caption']} assistant" for row in rows), trainer
    )
    base = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|end|>")
    base.save_pretrained(out / "words")
flags = ["--base", options.model or out / "words", "--output-dir", out / "tokenizer", "--overwrite"]
command("export", "tokenizer", out / "tokens", *flags)
tokenizer = transformers.AutoTokenizer.from_pretrained(out / "tokenizer")
tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE


def prompt_ids(caption: str) -> list[int]:
    """Training and sampling share this, so that the model is asked as it was taught."""
    message = {"role": "user", "content": ASKING + caption}
    text = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(str(text), add_special_tokens=False)


def shortened(caption: str) -> str:
    """Some of its clauses, since prompts are seldom as complete as captions."""
    clauses = re.split(r"(?=,| and )", caption)
    return "".join(clause for clause in clauses if random.random() < 0.7).lstrip(", ") or caption


# 3. Give a model the pose tokens, whose rows start from their geometry.
if options.model:
    config = transformers.AutoConfig.from_pretrained(options.model)
    config.num_hidden_layers = min(options.layers, config.num_hidden_layers)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, config=config).float()
else:
    config = transformers.LlamaConfig(
        hidden_size=128,
        intermediate_size=384,
        num_attention_heads=4,
        vocab_size=len(tokenizer),
        num_hidden_layers=options.layers,
        tie_word_embeddings=True,
        initializer_range=0.05,
    )
    model = transformers.LlamaForCausalLM(config)
init_embeddings(model, tokenizer, pose_tokenizer)

# 4. Train. To suit a CPU, only the rows of the answers' tokens are trained and scored.
texts = [row["messages"][1]["content"] + tokenizer.eos_token for row in rows]
answers = tokenizer(texts, add_special_tokens=False).input_ids
used = torch.tensor(sorted({id_ for answer in answers for id_ in answer}))
table = model.get_input_embeddings().weight.requires_grad_(False)
pose_rows = torch.nn.Parameter(table[used])
layers = [weight for weight in model.base_model.parameters() if weight.requires_grad]
groups = [{"params": [pose_rows], "lr": 5e-4}, {"params": layers, "lr": 2e-3}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 40, options.steps)
has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
began, losses = time.process_time(), []
for step in range(1, options.steps + 1):
    picked = sorted(
        random.choices(range(len(rows)), k=4 * ROWS_A_STEP), key=lambda i: len(answers[i])
    )
    picked = picked[step % 4 * ROWS_A_STEP :][:ROWS_A_STEP]  # of like lengths, for little padding
    pairs = [(prompt_ids(shortened(rows[i]["caption"])), answers[i]) for i in picked]
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, each)), True, padding)
        for each, padding in (
            ([prompt + answer for prompt, answer in pairs], 0),
            ([[-1] * len(prompt) + answer for prompt, answer in pairs], -1),
        )
    )
    is_answer, places = labels >= 0, torch.searchsorted(used, labels)
    inputs_embeds = torch.where(is_answer[..., None], pose_rows[places], table[ids])
    with torch.autocast("cpu", enabled=has_bfloat16):
        states = model.base_model(inputs_embeds=inputs_embeds, use_cache=False).last_hidden_state
        scores = states[:, :-1][is_answer[:, 1:]] @ pose_rows.T
    loss = torch.nn.functional.cross_entropy(scores.float(), places[is_answer])
    loss.backward()
    torch.nn.utils.clip_grad_norm_([pose_rows, *layers], 1)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    losses.append(loss.item())
    if step % 50 == 0:
        seconds = time.process_time() - began
        print(f"step {step}: loss {sum(losses[-50:]) / 50:.2f}, {seconds:.0f} s of CPU", flush=True)
table[used] = model.get_output_embeddings().weight.data[used] = pose_rows.data
model.save_pretrained(out / "model")
tokenizer.save_pretrained(out / "model")

# 5. Sample under the grammar, so that every window is valid, and write the motion.
windows = options.windows or max(round(150 / pose_tokenizer.window.frames), 1)
guide = PoseLogitsProcessor(pose_tokenizer, tokenizer, max_windows=windows)
untrained = torch.ones(len(table), dtype=torch.bool).index_fill(0, used, False)
samples = []
for prompt in options.prompt or PROMPTS:
    ids = torch.tensor([prompt_ids(prompt)] * options.samples)
    ids = model.eval().generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        logits_processor=[lambda _, scores: scores - 1000 * untrained, guide],
        max_new_tokens=400 * windows,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
        do_sample=True,
        temperature=TEMPERATURE,  # a model this small strays from its prompt when it is freer
        top_k=0,
    )[:, ids.shape[1] :]
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    samples += [{"caption": prompt, "text": text} for text in texts]
    path = out / (re.sub(r"\W+", "_", prompt).strip("_")[:100] + ".glb")
    poses = posetok.timeline(texts[0], tokenizer=pose_tokenizer)
    print("wrote", *posetok.save_motion(path, poses, body=pose_tokenizer.body, overwrite=True))
(out / "samples.jsonl").write_text("".join(json.dumps(each) + "\n" for each in samples))
command("evaluate", out / "samples.jsonl", "--real", out / "tokens")
