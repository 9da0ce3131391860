import numpy as np
import pyarrow as pa
import pytest

from memojax import UserError
from memojax.study.probe.triangle import as_images, pack, unpack
from memojax.study.store import Store, part_name, write_part
from tests import literal, tiny

CELLS = literal.pooled_cells(literal.random_attention(6, layers=2, heads=2))


@pytest.fixture
def folder(tmp_path):
    windows = tiny.random_windows(6)
    for number, rows in enumerate((slice(0, 4), slice(4, 6))):
        write_part(
            tmp_path / part_name(number), pa.array(list("abcdef"))[rows], windows[rows], windows[rows, :32], CELLS[rows]
        )
    return tmp_path


def test_the_triangle_loses_nothing():
    maps = literal.random_attention(3, layers=2, heads=1)[:, :, 0]
    assert (unpack(pack(maps)) == maps).all()
    assert (as_images(pack(maps), 2) == np.pad(maps, [(0, 0), (0, 0), (0, 2), (0, 2)]).transpose(2, 3, 1, 0)).all()


def test_rows_come_back_in_the_order_asked(folder):
    store = Store(folder, layers=2)
    assert (store.read(store.rows(list("fadfb"))) == CELLS[[5, 0, 3, 5, 1]]).all()
    assert store.next_part == 2
    with pytest.raises(UserError, match="no attention for the sequence_id 'z'"):
        store.rows(["a", "z"])


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
def test_damaged_rows_never_read_as_values(folder, harm):
    (chunk,) = (path for path in (folder / part_name(0) / "maps" / "c").rglob("*") if path.is_file())
    content = bytearray(chunk.read_bytes())
    content[100] ^= 1
    chunk.unlink()
    if harm != "delete":
        chunk.write_bytes(content[:-1000] if harm == "truncate" else content)
    with pytest.raises(UserError, match="part-000000 is damaged"):
        Store(folder, layers=2).read(np.arange(6))
