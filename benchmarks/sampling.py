"""What `PoseLogitsProcessor` adds to GPT-2's time a token, in CPU time on one thread.

Both are timed within the same calls of `generate`. The model's own time is that of its forward
passes alone, and the prompt's pass is left out.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from posetok import Tokenizer
from posetok.export.vocabulary import export_tokenizer
from posetok.sampling import PoseLogitsProcessor, init_embeddings


class Clock:
    def __init__(self, function: Any) -> None:
        self._function, self.seconds = function, list[float]()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        start = time.process_time()
        result = self._function(*arguments, **options)
        self.seconds.append(time.process_time() - start)
        return result

    def take_ms(self) -> float:
        """The mean since the last time, but for the first call."""
        later, self.seconds = self.seconds[1:], []
        return 1000 * sum(later) / len(later)


def compare(base: str, method: str, batches: tuple[int, ...], tokens: int) -> None:
    ours = Tokenizer(method)
    with tempfile.TemporaryDirectory() as folder:
        export_tokenizer([ours], base, Path(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(base)
    init_embeddings(model, tokenizer, ours)
    model.forward = forward = Clock(model.forward)
    processor = Clock(PoseLogitsProcessor(ours, tokenizer, min_windows=tokens))
    for batch in batches:
        torch.manual_seed(0)
        model.generate(
            torch.tensor([tokenizer.encode("a person walks")] * batch),
            logits_processor=[processor],
            do_sample=True,
            max_new_tokens=tokens,
            pad_token_id=tokenizer.eos_token_id,
        )
        theirs, added = forward.take_ms(), processor.take_ms()
        cells = f"{theirs:.0f} ms | {added:.2f} ms | {added / theirs:.1%}"
        print(f"| {method} | {batch} | {cells} |", flush=True)


@click.command(help=__doc__)
@click.option("--base", default="openai-community/gpt2", show_default=True)
@click.option("--method", "methods", multiple=True, default=["curvature", "compact", "motion"])
@click.option("--batch", "batches", multiple=True, type=int, default=[1, 16])
@click.option("--tokens", default=60, show_default=True)
def main(base: str, methods: tuple[str, ...], batches: tuple[int, ...], tokens: int) -> None:
    torch.set_num_threads(1)
    print("| method | batch | model | processor | added |\n|---|--:|--:|--:|--:|")
    for method in methods:
        compare(base, method, batches, tokens)


if __name__ == "__main__":
    main()
