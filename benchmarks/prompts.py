"""How often the model that examples/text_to_motion.py left in FOLDER does what it is asked.

Its samples are judged by their geometry, without the rules that wrote the captions.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import posetok
from posetok.body.body import FPS
from tracks import Poses

SECONDS = 5
WORDINGS = ("as in training", "a new sentence", "a new verb too")
REQUESTS = {
    "walk": ("A person walks forward.", "Could you walk across the room?", "Take a stroll."),
    "run": ("A person runs forward.", "Please run to the far door!", "Go for a jog."),
} | {
    f"turn {side}": (
        f"A person walks and turns {side}.",
        f"At the corner, make a {side} turn.",
        f"Veer {side}.",
    )
    for side in ("left", "right")
}
REQUESTS |= {
    f"raise {hands}": (
        f"A person raises {'the ' * (hands != 'both hands')}{hands}.",
        f"If you know the answer, raise {'your ' * (hands != 'both hands')}{hands}!",
        f"Put {'your ' * (hands != 'both hands')}{hands} in the air.",
    )
    for hands in ("left hand", "right hand", "both hands")
}


def done_in(clip: Poses) -> set[str]:
    """The requests that a clip meets."""
    joints = dict(zip(posetok.JOINTS, clip.swapaxes(0, 1), strict=True))
    speed = np.linalg.norm(np.diff(joints["pelvis"][:, ::2], axis=0), axis=1).mean() * FPS
    x, _, z = (joints["l_hip"] - joints["r_hip"]).T
    heading = np.degrees(np.unwrap(np.arctan2(-z, x)))
    turn = heading[-FPS // 2 :].mean() - heading[: FPS // 2].mean()
    left, right = (
        (joints[f"{side}_wrist"] - joints[f"{side}_shoulder"])[:, 1].max() > -0.1 for side in "lr"
    )
    holds = {
        "walk": 0.4 < speed < 2,
        "run": speed >= 2,
        "turn left": turn > 30,
        "turn right": turn < -30,
        "raise left hand": left and not right,
        "raise right hand": right and not left,
        "raise both hands": left and right,
    }
    return {request for request in REQUESTS if holds[request]}


@torch.inference_mode()
def sampled(folder: Path, prompts: list[str], temperature: float) -> list[str]:
    """As the example samples, but quicker: in one batch, and scoring only the trained tokens."""
    grammar = posetok.Tokenizer.load(folder / "text/posetok_text.json").grammar
    tokenizer: Any = AutoTokenizer.from_pretrained(folder / "model", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder / "model").eval()
    with open(folder / "text/train.jsonl", encoding="utf-8") as file:
        rows = [row for row in map(json.loads, file) if row["task"] == "text_to_motion"]
    trained = {tag for row in rows for tag in row["messages"][1]["content"].split()}
    ours = np.flatnonzero([tag in trained for tag in grammar.vocabulary])
    tags = [grammar.vocabulary[id_] for id_ in ours]
    theirs = torch.tensor(tokenizer.convert_tokens_to_ids([*tags, tokenizer.eos_token]))
    head = model.get_input_embeddings().weight[theirs]

    chats = [[{"role": "user", "content": f"Show this motion: {each}"}] for each in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    ids, mask, cache = batch.input_ids, batch.attention_mask, None
    states, live = [grammar.start() for _ in prompts], list(range(len(prompts)))
    written: list[list[str]] = [[] for _ in prompts]
    windows = round(SECONDS * FPS / grammar.window_frames)
    while live:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        out = model.base_model(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        )
        allowed = np.zeros((len(live), len(theirs)), np.bool_)
        for row, state in zip(allowed, (states[number] for number in live), strict=True):
            row[:-1] = state.allowed()[ours] & (state.windows < windows)
            row[-1] = state.windows > 0 and state.between_windows
        scores = out.last_hidden_state[:, -1] @ head.T / temperature
        chances = scores.masked_fill(~torch.from_numpy(allowed), -torch.inf).softmax(1)
        picks = torch.multinomial(chances, 1)[:, 0]
        going = torch.nonzero(picks < len(tags))[:, 0]
        if len(going) < len(live):
            out.past_key_values.batch_select_indices(going)
        live, cache = [live[row] for row in going], out.past_key_values
        ids, mask = (
            theirs[picks[going], None],
            torch.nn.functional.pad(mask[going], (0, 1), value=1),
        )
        for number, pick in zip(live, picks[going].tolist(), strict=True):
            states[number].push(int(ours[pick]))
            written[number].append(tags[pick])
    return list(map(" ".join, written))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--samples", default=10, show_default=True, help="of each prompt")
@click.option("--temperature", default=0.5, show_default=True)
def main(folder: Path, samples: int, temperature: float) -> None:
    torch.manual_seed(0)
    asked, done = [p for each in REQUESTS.values() for p in each] * samples, defaultdict(list)
    for prompt, text in zip(asked, sampled(folder, asked, temperature), strict=True):
        clip = posetok.timeline(text)
        done[prompt].append(done_in(clip[np.isfinite(clip).all(axis=(1, 2))]))
    click.echo(f"| request | {' | '.join(WORDINGS)} | when asked for another |\n{'|---' * 5}|")
    for request, prompts in REQUESTS.items():
        cells = (f"{sum(request in each for each in done[p])} of {len(done[p])}" for p in prompts)
        unasked = [request in each for p in done if p not in prompts for each in done[p]]
        click.echo(f"| {request} | {' | '.join(cells)} | {np.mean(unasked):.0%} |")


if __name__ == "__main__":
    main()
