"""A grammar that lives wholly in this file works in every command that handles tokens."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import posetok
from posetok.cli.main import cli
from posetok.codec.grammar import (
    AGENT_CLOSE,
    AGENT_OPEN,
    Evaluated,
    Fitted,
    Grammar,
    Method,
    Parsed,
    Search,
    TextReader,
)
from posetok.codec.registry import METHODS
from support import DECLARED, write_tracks


def evaluate(levels, grammar):
    """A window is one token: a T-pose whose head is at one of 100 heights."""
    poses = np.tile(np.float32(grammar.body.rest_pose), (len(levels), grammar.window_frames, 1, 1))
    poses[:, :, 10, 1] = np.array(levels)[:, None] / 100
    is_knot = np.zeros((len(levels), 17, grammar.window_frames), bool)
    is_knot[:, 10, 0] = True
    return Evaluated(poses, is_knot)


class ToyReader(TextReader):
    token = opening = boundary = r"<head_top_toy\d+>"
    mark = "<head_top_toy"

    def read(self, sections):
        levels = (map(int, re.findall(r"toy(\d+)", section.text)) for section in sections)
        return [[Parsed(self.of(8), 30, evaluate, n, [True] * 17) for n in own] for own in levels]


class ToyGrammar(Grammar):
    name, reader = "toy", ToyReader

    def _tokens(self):
        return [AGENT_OPEN, AGENT_CLOSE, *(f"<head_top_toy{level}>" for level in range(100))]

    def quantisation(self):
        return {"levels": 100}

    def sample_windows(self, count):
        return [[2 + level % 100] for level in range(count)]


class ToySearch(Search):
    def fit(self, batches):
        heights = np.concatenate([batch.poses[:, 0, 10, 1] for batch in batches])
        levels = (100 * heights).round().clip(0, 99).astype(np.int32)
        poses, is_knot, _ = evaluate(levels, self.grammar)
        offsets = np.arange(len(levels) + 1)
        errors = 1000 * np.linalg.norm(poses - np.concatenate([b.poses for b in batches]), axis=3)
        return Fitted(levels + 2, offsets, is_knot, lambda: (errors, None))


def command(*words):
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("format_", ["jsonl", "parquet"])
def test_a_grammar_is_added_by_one_line(tmp_path, monkeypatch, format_):
    monkeypatch.setattr("support.ToySearch", ToySearch, raising=False)
    monkeypatch.setitem(METHODS, "toy", Method(ToyGrammar, "support:ToySearch", ()))
    tracks, out = write_tracks(tmp_path / "tracks", 1), tmp_path / "out"
    flags = [*DECLARED, "--method", "toy"]
    command("run", "--input-dir", tracks, "--output-dir", out, "--format", format_, *flags)
    assert "All is whole" in command("check", "--deep", out)
    assert (
        json.loads(command("report", out, "--json", "--output", tmp_path / "r.html"))["tokens"] == 8
    )
    assert "<head_top_toy" in command("inspect", tracks / "v00.npy", *flags, "--window", 8)
    assert len(command("export", "vocab", "--method", "toy").split()) == 102
    command("export", "jsonl", out, "--output-dir", tmp_path / "copy")
    command("decode", tmp_path / "copy" / "v00_tokens.jsonl", "--output", tmp_path / "poses.npy")
    assert np.load(tmp_path / "poses.npy").shape == (8, 8, 17, 3)
    xyz = posetok.encode(np.zeros((8, 17, 3)))
    assert posetok.decode(f"{xyz} <head_top_toy50> {xyz}")[:, 0, 10, 1].round(1).tolist() == [
        0,
        0.5,
        0,
    ]
