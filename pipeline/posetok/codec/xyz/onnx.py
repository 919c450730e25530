"""The `xyz` decoder in ONNX operators."""

from posetok.codec.grammar import Grammar
from posetok.codec.onnx.decoder import PADDING, KnotTable, earlier, is_one_window
from posetok.codec.onnx.graph import FLOAT, Tensor
from posetok.codec.onnx.pchip import interpolate
from posetok.codec.xyz import well_formed as xyz
from posetok.codec.xyz.knots import RANGE_M
from posetok.codec.xyz.vocabulary import CLOSE_IDS, JOINT_COUNT, LEVELS


def decode(ids: Tensor, grammar: Grammar) -> tuple[Tensor, Tensor]:
    size, frames = len(grammar.vocabulary), grammar.window_frames
    states, follows = xyz.STATE[:size].copy(), xyz.FOLLOWS.copy()
    states[PADDING] = padding = len(follows) - 1
    follows[padding, padding] = follows[states[CLOSE_IDS[-1]], padding] = True
    follows[padding, states[xyz.KIND[:size] == xyz.RATE]] = True

    kind, number = ids.look_up(xyz.KIND[:size]), ids.look_up(xyz.NUMBER[:size])
    is_time, last_time = kind.equals(xyz.TIME), earlier(number, 4)
    is_first = earlier(kind, 1).equals(xyz.OPEN)
    rises = (is_first & number.equals(0)) | (~is_first & (number > last_time))
    timely = (~is_time | rises) & (~kind.equals(xyz.CLOSE) | last_time.equals(frames - 1))

    knots = KnotTable(ids.look_up(xyz.JOINT[:size].clip(0)), is_time, JOINT_COUNT, frames)
    x, y, z = (knots.of(kind.equals(axis), number).widened(3) for axis in (xyz.X, xyz.Y, xyz.Z))
    levels = x.op("Concat", y, z, axis=3).to(FLOAT)
    curves = interpolate(knots.of(is_time, number), levels, knots.counts, frames)
    poses = curves * (2 * RANGE_M / (LEVELS - 1)) - RANGE_M
    return poses, is_one_window(ids, states, follows) & timely.all(1)
