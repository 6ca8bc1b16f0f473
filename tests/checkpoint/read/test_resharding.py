"""Boxes of a tensor are saved by some ranks, and others are read."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paft.checkpoint.read import reader
from paft.checkpoint.read.restoration import Target
from paft.checkpoint.state.layout import Shard, StateLayout, TensorInfo
from paft.checkpoint.store import catalog, chunks
from paft.checkpoint.store.format import CHUNK_BYTES, Branch
from paft.checkpoint.store.retention import Retention
from paft.checkpoint.store.storage import Storage
from paft.checkpoint.write.saver import Save, Saver, WriterSettings
from tests.checkpoint.disks import summary


def save_boxes(storage, whole, boxes):
    """Save each box of `whole` as a rank would, and give the manifest."""
    info = TensorInfo("w", "int32", tuple(whole.shape))
    branch = Branch("run", 1, None, 0)

    def save(rank):
        part = whole[boxes[rank]]
        shard = Shard(info, tuple(span.start for span in boxes[rank]), tuple(part.shape))
        request = Save(branch, 1, {}, StateLayout({"w": {"tensor": "w"}}, [shard]))
        saver = Saver(storage, WriterSettings(rank, len(boxes), True, Retention(1)), lambda: None)
        saver.save(request, part.numpy().copy().reshape(-1).view("u1"))
        saver.close()

    with ThreadPoolExecutor(len(boxes)) as ranks:
        list(ranks.map(save, range(len(boxes))))
    return catalog.read_manifest(storage, catalog.find(storage))


def read_box(storage, manifest, box):
    out = torch.zeros([span.stop - span.start for span in box], dtype=torch.int32)
    plan = reader._Plan()
    plan.add(manifest.tensors[0], Target(out, tuple(span.start for span in box), live=False))
    chunks.read(storage, manifest, plan.wanted)
    for destination, source in plan.copies:
        destination.copy_(source)
    return out


@st.composite
def shardings(draw):
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))

    def grid(most):
        cuts = [[0, size] for size in shape]
        for dim in draw(st.lists(st.integers(0, len(shape) - 1), max_size=most)):
            cuts[dim].append(draw(st.integers(0, shape[dim])))
        spans = [itertools.starmap(slice, itertools.pairwise(sorted(at))) for at in cuts]
        return list(itertools.product(*spans))

    return shape, grid(2) * draw(st.integers(1, 2)), grid(3)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
@given(shardings())
def test_any_sharding_restores_onto_any_other(tmp_path_factory, sharding):
    shape, saved, wanted = sharding
    whole = torch.arange(math.prod(shape), dtype=torch.int32).view(shape)
    storage = Storage(tmp_path_factory.mktemp("boxes"))
    manifest = save_boxes(storage, whole, saved)
    assert summary(storage.url).stored_bytes <= whole.nbytes
    for box in wanted:
        assert torch.equal(read_box(storage, manifest, box), whole[box])


def test_a_rank_reads_only_the_chunks_that_it_needs(disk):
    whole = torch.randint(-(2**31), 2**31, (16, CHUNK_BYTES // 8), dtype=torch.int32)
    storage, columns = Storage(disk.url), slice(0, whole.shape[1])
    manifest = save_boxes(storage, whole, [(slice(0, 16), columns)])
    for rows, needed in ((slice(4, 6), 1), (slice(5, 7), 2)):
        disk.bytes_read = 0
        assert torch.equal(read_box(storage, manifest, (rows, columns)), whole[rows])
        assert disk.bytes_read == needed * CHUNK_BYTES
