import numpy as np
import pytest

from posetok import DataError
from posetok.export.layout import Layout
from posetok.export.megatron.tag_table import TagTable


@pytest.mark.parametrize("method", ["curvature", "compact"])
def test_every_tag_is_found_wherever_it_stands(method):
    tags = Layout(method, 256).vocabulary
    table = TagTable(tags, np.arange(len(tags)))
    ids = np.random.default_rng(0).permutation(len(tags))
    texts = [" ".join(tags[id_] for id_ in part) for part in np.array_split(ids, 100)]
    found = table.look_up(texts)
    assert [each.tolist() for each in found] == [part.tolist() for part in np.array_split(ids, 100)]
    with pytest.raises(DataError, match="<nose_x_256>"):
        table.look_up([*texts, "<agent> <nose_x_256> </agent>"])


def test_tags_may_differ_anywhere():
    tags = [f"<finger_{finger}_knuckle_d_1234>" for finger in range(3)]
    assert TagTable(tags, np.arange(3)).look_up([" ".join(tags[::-1])])[0].tolist() == [2, 1, 0]
