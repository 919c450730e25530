"""From a sentence to a BVH file: tokenize captioned motion, train a small model, and sample.

Without --tracks it makes its own captioned demo motion. Flags that it does not know go to
`posetok run`, for example: --tracks clips/ --captions captions.csv --source bvh
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import posetok
from demo_motion import write_corpus
from posetok.sampling import PoseLogitsProcessor, init_embeddings

DOCUMENT_TOKENS, DOCUMENTS_A_STEP = 400, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tracks", type=Path, help="a file or a folder of motion")
parser.add_argument("--captions", type=Path, help="a table of video_id and text")
parser.add_argument("--prompt", action="append", help="may be given several times")
parser.add_argument("--samples", type=int, default=10, help="of each prompt")
parser.add_argument("--windows", type=int, default=10, help="of each sample, of 8 frames each")
parser.add_argument("--steps", type=int, default=1200, help="of training")
parser.add_argument("--output-dir", type=Path, default=Path("outputs/example"))
options, run_flags = parser.parse_known_args()
out = options.output_dir
torch.manual_seed(0)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def command(*words: object) -> None:
    if status := subprocess.call([sys.executable, "-P", "-m", "posetok", *map(str, words)]):
        sys.exit(status)


# 1. Tokenize the motion, and put the captions beside it.
if options.tracks is None:
    write_corpus(out / "demo")
    options.tracks, options.captions = out / "demo/tracks", out / "demo/captions.csv"
    run_flags += ["--units", "m", "--up", "+y", "--fps", "30"]
run_flags += ["--overwrite", "--prune"]  # an earlier example may have had other tracks
inputs = ["--input-dir", options.tracks] if options.tracks.is_dir() else [options.tracks]
command("run", *inputs, "--output-dir", out / "tokens", "--method", "motion", *run_flags)
pose_tokenizer = posetok.Tokenizer.load(out / "tokens")
captions = ["--captions", options.captions] if options.captions else []
cuts = ["--max-tokens", DOCUMENT_TOKENS, "--overwrite"]
cuts += ["--mirror"] if pose_tokenizer.body.is_symmetric else []
command("export", "text", out / "tokens", *captions, *cuts, "--output-dir", out / "text")
with open(out / "text/train.jsonl", encoding="utf-8") as file:
    rows = [json.loads(line) for line in file]

# 2. Extend a tokenizer. This one is made from the captions; a pretrained one works the same way.
words = Tokenizer(models.BPE())
words.pre_tokenizer, words.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
alphabet = pre_tokenizers.ByteLevel.alphabet()
trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
words.train_from_iterator((row["caption"] for row in rows), trainer)
base = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|end|>")
base.save_pretrained(out / "words")
folders = ["--base", out / "words", "--output-dir", out / "tokenizer", "--overwrite"]
command("export", "tokenizer", out / "tokens", *folders)
tokenizer = transformers.AutoTokenizer.from_pretrained(out / "tokenizer", pad_token="<|end|>")

# 3. Train a small model. Its rows for the pose tokens start from their geometry.
config = transformers.LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=3,
    num_attention_heads=4,
    tie_word_embeddings=True,
    initializer_range=0.05,
    eos_token_id=tokenizer.eos_token_id,
    pad_token_id=tokenizer.eos_token_id,
)
model = transformers.LlamaForCausalLM(config)
init_embeddings(model, tokenizer, pose_tokenizer)
groups = [
    {"params": model.get_input_embeddings().parameters(), "lr": 5e-4},  # gently, to keep that
    {"params": [*model.model.layers.parameters(), *model.model.norm.parameters()], "lr": 3e-3},
]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 40, options.steps)
began = time.monotonic()
for step in range(options.steps):
    texts = []
    for row in (rows[i] for i in torch.randint(len(rows), (DOCUMENTS_A_STEP,))):
        # Half the time, only the caption's first clause, since prompts are often that short.
        caption = row["caption"].split(",")[0] if torch.rand(()) < 0.5 else row["caption"]
        texts.append(caption + row["text"][row["text"].index(" <motion") :])
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    loss = model(batch.input_ids, labels=labels).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.2f}, {time.monotonic() - began:.0f} s", flush=True)
model.save_pretrained(out / "model")

# 4. Sample under the grammar, so that every window is valid, and write the motion.
length = {"min_windows": options.windows, "max_windows": options.windows}
guide = PoseLogitsProcessor(pose_tokenizer, tokenizer, **length)
samples = []
for prompt in options.prompt or ["walk", "run", "wave left hand"]:
    prompts = tokenizer([prompt] * options.samples, return_tensors="pt")
    ids = model.eval().generate(
        input_ids=prompts.input_ids,
        attention_mask=prompts.attention_mask,
        logits_processor=[guide],
        max_new_tokens=400 * options.windows,
        do_sample=True,
        temperature=0.3,  # a model this small strays from its prompt when it is freer
        top_k=0,
    )
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    samples += [{"caption": prompt, "text": text} for text in texts]
    name = re.sub(r"\W+", "_", prompt)[:100]
    for suffix in ("bvh", "mp4"):
        print("wrote", *posetok.save_motion(out / f"{name}.{suffix}", posetok.timeline(texts[0])))
(out / "samples.jsonl").write_text("".join(json.dumps(each) + "\n" for each in samples))
command("evaluate", out / "samples.jsonl", "--real", out / "tokens")
