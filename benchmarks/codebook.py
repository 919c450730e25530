"""A residual VQ-VAE of MoMask's kind, made small enough to train on a CPU.

As in MoMask, convolutions shorten time four times, and each of six codebooks of 512 entries
quantises what the ones before it left. The codebooks follow a moving average, idle entries are
reset, and some clips use only the first few, so that any number of them decodes.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tracks import Poses

LEVELS, ENTRIES, FRAMES_A_CODE = 6, 512, 4
WIDTH, CODE_WIDTH = 160, 32
CROP_FRAMES, BATCH = 48, 48
LEARNING_RATE, DECAY, DROPOUT, COMMITMENT = 1.5e-3, 0.99, 0.4, 0.02
R_HIP, L_HIP = 1, 4
# A row is the 16 joints about the pelvis, its height, its step and the turn. This weighs them as
# metres of joint error: a step or a turn adds up over the frames that follow.
SCALE = torch.tensor([5.0] * 48 + [5.0, 40.0, 40.0, 40.0])


def features(clip: Poses) -> Tensor:
    """(52, T) from (T, 17, 3) poses that travel. Where the clip starts and faces is left out."""
    flat = clip[..., 0] + 1j * clip[..., 2]
    heading = np.unwrap(np.angle(flat[:, L_HIP] - flat[:, R_HIP]))
    back = np.exp(-1j * heading)
    local = (flat[:, 1:] - flat[:, :1]) * back[:, None]
    step = np.diff(flat[:, 0], prepend=2 * flat[0, 0] - flat[1, 0]) * back
    turn = np.diff(heading, prepend=2 * heading[0] - heading[1])
    heights = clip[:, 1:, 1] - clip[:, :1, 1]
    rows = np.c_[local.real, heights, local.imag, clip[:, 0, 1] - 1, step.real, step.imag, turn]
    return (torch.tensor(rows, dtype=torch.float32) * SCALE).T


def poses(rows: Tensor) -> Poses:
    """The inverse of `features`, starting at the origin."""
    x, y, z, height, step_x, step_z, turn = np.split(
        (rows.T / SCALE).numpy(), [16, 32, 48, 49, 50, 51], axis=1
    )
    ahead = np.exp(1j * (turn.cumsum(axis=0) - turn[0]))
    path = ((step_x + 1j * step_z) * ahead).cumsum(axis=0)
    flat = np.pad(x + 1j * z, ((0, 0), (1, 0))) * ahead + path - path[0]
    up = np.pad(y, ((0, 0), (1, 0))) + height + 1
    return np.stack([flat.real, up, flat.imag], axis=2).astype(np.float32)


class _Residual(nn.Sequential):
    def __init__(self, dilation: int) -> None:
        wide = nn.Conv1d(WIDTH, WIDTH, 3, padding=dilation, dilation=dilation)
        super().__init__(nn.GELU(), wide, nn.GELU(), nn.Conv1d(WIDTH, WIDTH, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _same(inputs: int, outputs: int) -> nn.Conv1d:
    return nn.Conv1d(inputs, outputs, 3, padding=1, padding_mode="replicate")


class Codebook(nn.Module):
    sums: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        down: list[nn.Module] = [_same(len(SCALE), WIDTH), nn.GELU()]
        up: list[nn.Module] = [_same(CODE_WIDTH, WIDTH)]
        for _ in range(2):
            down += [nn.Conv1d(WIDTH, WIDTH, 4, 2, 1), _Residual(1), _Residual(3)]
            up += [_Residual(3), _Residual(1), nn.Upsample(scale_factor=2), _same(WIDTH, WIDTH)]
        self.encoder = nn.Sequential(*down, _same(WIDTH, CODE_WIDTH))
        self.decoder = nn.Sequential(*up, nn.GELU(), _same(WIDTH, len(SCALE)))
        self.register_buffer("sums", torch.zeros(LEVELS, ENTRIES, CODE_WIDTH))
        self.register_buffer("counts", torch.full((LEVELS, ENTRIES), 1e-3))

    @property
    def entries(self) -> Tensor:
        return self.sums / self.counts[..., None]

    @torch.no_grad()
    def _codes(self, latents: Tensor) -> Tensor:
        """(n, LEVELS) for (n, CODE_WIDTH). In training, this also moves the entries."""
        left, codes = latents, []
        for entries, sums, counts in zip(self.entries, self.sums, self.counts, strict=True):
            codes.append(code := (left @ entries.T - entries.square().sum(1) / 2).argmax(dim=1))
            if self.training:
                sums.mul_(DECAY).index_add_(0, code, left, alpha=1 - DECAY)
                counts.lerp_(code.bincount(minlength=ENTRIES).float(), 1 - DECAY)
                idle = counts < 0.03
                counts[idle] = 0.1
                sums[idle] = 0.1 * left[torch.randint(len(left), (int(idle.sum()),))]
            left = left - entries[code]
        return torch.stack(codes, dim=1)

    def loss(self, rows: Tensor) -> Tensor:
        latents = self.encoder(rows).transpose(1, 2)
        entries = self.entries
        parts = entries[torch.arange(LEVELS), self._codes(latents.flatten(0, 1))]
        levels = torch.randint(LEVELS, (len(rows),))
        levels[torch.rand(len(rows)) > DROPOUT] = LEVELS - 1
        nearest = parts.cumsum(dim=1).unflatten(0, latents.shape[:2])
        nearest = nearest[torch.arange(len(rows)), :, levels]
        miss = self.decoder((latents + (nearest - latents).detach()).transpose(1, 2)) - rows
        commitment = functional.mse_loss(latents, nearest)
        return miss.abs().mean() + 0.5 * miss.diff().abs().mean() + COMMITMENT * commitment

    @torch.no_grad()
    def encode(self, clip: Poses) -> Tensor:
        """(T / FRAMES_A_CODE, LEVELS) codes. The first columns alone decode too."""
        return self._codes(self.encoder(features(clip)[None])[0].T)

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Poses:
        latents = self.entries[torch.arange(codes.shape[1]), codes].sum(dim=1)
        return poses(self.decoder(latents.T[None])[0])


def trained(clips: Sequence[Poses], mirror: Sequence[int], minutes: float, path: Path) -> Codebook:
    """Trained for this much CPU time on the clips and their mirror images, unless stored."""
    torch.manual_seed(0)
    model = Codebook()
    if path.exists():
        model.load_state_dict(torch.load(path))
        return model.eval()
    mirrored = [clip[:, mirror] * np.array([-1, 1, 1], np.float32) for clip in clips]
    rows = [features(clip) for clip in [*clips, *mirrored]]
    rows = [functional.pad(r, (0, max(CROP_FRAMES - r.shape[1], 0)), "replicate") for r in rows]
    lengths = torch.tensor([each.shape[1] for each in rows])
    stream, firsts = torch.cat(rows, dim=1).T.contiguous(), lengths.cumsum(0) - lengths
    optimizer = torch.optim.AdamW(model.parameters(), 0, (0.9, 0.99), weight_decay=0.01, fused=True)
    began, steps = time.process_time(), 0
    while (done := (time.process_time() - began) / (60 * minutes)) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(steps / 200, 1 - done)
        chosen = torch.multinomial(lengths.float(), BATCH, replacement=True)
        starts = firsts[chosen] + (torch.rand(BATCH) * (lengths[chosen] - CROP_FRAMES + 1)).long()
        loss = model.loss(stream[starts[:, None] + torch.arange(CROP_FRAMES)].transpose(1, 2))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        if steps % 500 == 0:
            print(f"step {steps:,}, {done:.0%} of the time: loss {loss.item():.4f}", flush=True)
    torch.save(model.state_dict(), path)
    return model.eval()
