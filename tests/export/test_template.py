import pytest

from posetok import UsageError
from posetok.export.corpus import around, check_template, with_sides_swapped


def test_a_caption_is_no_field_and_no_tag():
    template = r"<|user|>{{{caption}}}\n{motion}!"
    check_template(template, ())
    before, after = around(template, '{motion} "a" < b <agent><|end|>')
    assert before == '<|user|>{{motion} "a" < b \u2039agent\u203a\u2039|end|\u203a}\n'
    assert after == "!"


@pytest.mark.parametrize(
    "template",
    [
        "{caption}",
        "{motion}{motion}",
        "{motion} {",
        "{motion} {text}",
        "{motion} {caption.__class__}",
        "{motion} {caption!r}",
        "<fps_30> {motion}",
        "<{caption}> {motion}",
    ],
)
def test_a_wrong_template_is_refused(template):
    with pytest.raises(UsageError, match="--template"):
        check_template(template, ["<fps_30>"])


@pytest.mark.parametrize(
    ("caption", "swapped"),
    [
        ("Left hand, RIGHT foot, left-handed", "Right hand, LEFT foot, right-handed"),
        ("turn_left TurnRight leftArm rightwards", "turn_right TurnLeft rightArm leftwards"),
        ("clockwise, then Counter-clockwise", "counterclockwise, then Clockwise"),
        ("upright bright leftover cleft rights", "upright bright leftover cleft rights"),
    ],
)
def test_sides_are_swapped(caption, swapped):
    assert with_sides_swapped(caption) == swapped
