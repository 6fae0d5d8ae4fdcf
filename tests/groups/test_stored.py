"""Stored ``Segments``: they load by default, and a damaged one is refused."""

import copyreg
import io
import pickle

import pytest
import torch

import torchops
from torchops import Segments

MADE = {
    "ids": lambda: Segments.from_ids([[1, -1, 0], [0, 0, 1]]),
    "lengths": lambda: Segments.from_lengths([2, 0], 3),
    "spans": lambda: Segments.from_spans([0, 1], [2, 3], 3),
    "no spans": lambda: Segments.from_spans([], [], 3),
}


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


def load_legacy(file, **options):
    """From torch 2.16 on, that format needs ``weights_only=False``, whatever it holds."""
    return torch.load(file, weights_only=torch.__version__ < "2.16", **options)


def total(segments):
    x = torch.tensor([1, 2, 4]).expand(*segments.lengths.shape[:-1], 3)
    return torchops.global_sum_pool(x, segments=segments).tolist()


@pytest.mark.parametrize("name", MADE)
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_plain_torch_load(name, zipped):
    file = saved({"batch": MADE[name]()}, _use_new_zipfile_serialization=zipped)
    load = torch.load if zipped else load_legacy
    assert total(load(file)["batch"]) == total(MADE[name]())
    file.seek(0)
    assert repr(load(file, map_location="meta")["batch"]) == repr(MADE[name]())


DAMAGE = [
    ("ids", {"_slots": torch.tensor([[1, 9, 0], [0, 0, 1]])}, "out of range"),
    ("ids", {"_slots": torch.tensor([[1, -1, 0], [0, 0, 1]])}, "out of range"),
    ("ids", {"_lengths": torch.tensor([[1, 10**9], [2, 1]])}, "do not count"),
    ("ids", {"_lengths": torch.tensor([1, 1])}, "batch shape"),
    ("ids", {"_ordered": True}, "ordered"),
    ("lengths", {"_slots": torch.tensor([0.0, 0, 2])}, "int64"),
    ("lengths", {"_lengths": None}, "int64"),
    ("spans", {"_members": torch.tensor([0, 1, 1, 3])}, "span is out of range"),
    ("spans", {"_members": torch.tensor([0, 1])}, "wrong shape"),
    ("spans", {"_extent": None}, "int64"),
]


@pytest.mark.parametrize(("name", "change", "says"), DAMAGE)
def test_a_damaged_state_is_refused(name, change, says, monkeypatch):
    segments = MADE[name]()
    state = {**segments.__getstate__(), **change}
    monkeypatch.setattr(
        Segments, "__reduce_ex__", lambda *_: (copyreg.__newobj__, (Segments,), state), False
    )
    for load in (
        lambda: torch.load(saved(segments)),
        lambda: pickle.loads(pickle.dumps(segments)),
        lambda: total(load_legacy(saved(segments, _use_new_zipfile_serialization=False))),
    ):
        with pytest.raises(ValueError, match=f"^Segments: .*inconsistent.*{says}"):
            load()
