"""The small transformer of learn.py: its training, and sampling from it under a grammar."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

WIDTH, LAYERS, HEADS, CONTEXT = 128, 2, 4, 768
LEARNING_RATE, ROWS_A_STEP = 4e-3, 2

Cache = list[tuple[Tensor, Tensor]]


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.think = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, start: int, cache: tuple[Tensor, Tensor] | None) -> Tensor:
        rows, length, _ = x.shape
        query, key, value = self.attend(x).view(rows, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        query, key = _rotated(query, start), _rotated(key, start)
        if cache:  # a ring that holds the last CONTEXT positions
            for stored, new in zip(cache, (key, value), strict=True):
                stored[:, :, start % CONTEXT : start % CONTEXT + length] = new
            key, value = (stored[:, :, : start + length] for stored in cache)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=length > 1)
        x = x + self.merge(mixed.transpose(1, 2).reshape(rows, length, WIDTH))
        return x + self.think(x)


def _rotated(x: Tensor, start: int) -> Tensor:
    half = x.shape[-1] // 2
    angles = torch.arange(start, start + x.shape[2])[:, None] * 2000 ** (-torch.arange(half) / half)
    a, b, sin, cos = x[..., :half], x[..., half:], angles.sin(), angles.cos()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Model(nn.Module):
    """It names a token's group, such as its joint, and then the token within it.

    That is an exact softmax whose cost does not grow with the vocabulary.
    """

    def __init__(self, groups: NDArray[np.int64], rows: NDArray[np.float32] | None) -> None:
        super().__init__()
        self.groups = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
        self.sizes = self.groups.bincount().tolist()
        # The table is sorted by group, so that each group's rows are one slice of it.
        self.order = self.groups.argsort(stable=True)
        self.row_of = self.order.argsort()
        table = torch.randn(len(groups), WIDTH)
        if rows is not None:
            table[: len(rows)] = torch.from_numpy(rows)
        self.table = nn.Parameter(table[self.order])
        self.layers = nn.ModuleList(_Layer() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.to_group = nn.Linear(WIDTH, len(self.sizes))
        self.to_token = nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.zeros(len(self.sizes), WIDTH))

    def forward(self, ids: Tensor, start: int = 0, cache: Cache | None = None) -> Tensor:
        x = functional.embedding(self.row_of[ids], self.table)
        for number, layer in enumerate(self.layers):
            x = layer(x, start, cache[number] if cache else None)
        return self.norm(x)

    def surprise(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """The nats that the model spends on these next tokens, in all."""
        groups, order = self.groups[ids].sort()
        hidden, rows = hidden[order], self.row_of[ids][order]
        total = functional.cross_entropy(self.to_group(hidden), groups, reduction="sum")
        counts, first = groups.bincount(minlength=len(self.sizes)).tolist(), 0
        queries = (self.to_token(hidden) + self.bias[groups]) / WIDTH**0.5
        for table, own, targets in zip(
            self.table.split(self.sizes), queries.split(counts), rows.split(counts), strict=True
        ):
            if len(targets) and len(table) > 1:
                total = total + functional.cross_entropy(
                    own @ table.T, targets - first, reduction="sum"
                )
            first += len(table)
        return total

    def log_chances(self, hidden: Tensor, wanted: Tensor) -> Tensor:
        """Of every token in the groups that hold a `wanted` one; the others get no chance."""
        of_groups, queries = self.to_group(hidden).log_softmax(-1), self.to_token(hidden)
        chances = torch.full((len(hidden), len(self.table)), -torch.inf)
        tables, parts = self.table.split(self.sizes), chances.split(self.sizes, dim=1)
        for group in self.groups[wanted].unique().tolist():
            scores = (queries + self.bias[group]) @ tables[group].T / WIDTH**0.5
            parts[group][:] = of_groups[:, group, None] + scores.log_softmax(-1)
        return chances[:, self.row_of]


def train(model: Model, stream: Tensor, tokens: int) -> None:
    steps = max(tokens // (ROWS_A_STEP * CONTEXT), 2)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, (0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 40, 1, 2.5 * (1 - step / steps))
    )
    for _ in range(steps):
        starts = torch.randint(len(stream), (ROWS_A_STEP, 1))
        ids = stream[(starts + torch.arange(CONTEXT + 1)) % len(stream)]
        loss = model.surprise(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        optimizer.zero_grad()
        (loss / (ROWS_A_STEP * CONTEXT)).backward()
        optimizer.step()
        schedule.step()


@torch.inference_mode()
def bits(model: Model, stream: Tensor) -> float:
    """Spent on a whole stream. Each token sees at least half a context."""
    total, half = 0.0, CONTEXT // 2
    for start in range(0, len(stream), half):
        count = min(half, len(stream) - start)
        ids = stream[torch.arange(start - half, start + count) % len(stream)]
        total += model.surprise(model(ids[None, :-1])[0, -count:], ids[-count:]).item()
    return total / np.log(2)


@torch.inference_mode()
def continued(
    model: Model,
    prompts: Tensor,
    states: list[Any],
    windows: int,
    choose: Callable[[Tensor], Tensor],
    forced: bool,
) -> list[list[int] | None]:
    """Some more windows after each prompt; None where a free model breaks the grammar.

    The model's last id ends a clip, and is never chosen.
    """
    shape = (len(prompts), HEADS, CONTEXT, WIDTH // HEADS)
    cache = [(torch.empty(shape), torch.empty(shape)) for _ in range(LAYERS)]
    hidden, position = model(prompts, 0, cache)[:, -1], prompts.shape[1]
    states = [copy.copy(state) for state in states]
    goals = [state.windows + windows for state in states]
    results: list[Any] = [[] for _ in states]
    active = list(range(len(states)))
    while active:
        allowed = np.pad([states[row].allowed() for row in active], ((0, 0), (0, 1)))
        offered = allowed if forced else np.arange(allowed.shape[1])[None] < allowed.shape[1] - 1
        chances = model.log_chances(hidden, torch.from_numpy(offered.any(axis=0)))
        ids = choose(chances.masked_fill(torch.from_numpy(~offered), -torch.inf))
        for row, mask, id_ in zip(active, allowed, ids.tolist(), strict=True):
            if mask[id_]:
                states[row].push(id_)
                results[row].append(id_)
            else:
                results[row] = None
        goes_on = [results[row] is not None and states[row].windows < goals[row] for row in active]
        if not all(goes_on):
            keep = torch.tensor(goes_on)
            ids, cache = ids[keep], [(keys[keep], values[keep]) for keys, values in cache]
            active = [row for row, stays in zip(active, goes_on, strict=True) if stays]
        if active:
            hidden, position = model(ids[:, None], position, cache)[:, 0], position + 1
    return results


def likeliest(chances: Tensor) -> Tensor:
    return chances.argmax(dim=1)


def drawn(chances: Tensor) -> Tensor:
    sums = chances.softmax(dim=1).cumsum(dim=1)
    marks = (1 - torch.rand(len(sums), 1)) * sums[:, -1:]
    return torch.searchsorted(sums, marks)[:, 0]
