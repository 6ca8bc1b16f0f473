"""Other libraries' datasets, as a trainer hands them over. Mosaic and LitData are optional."""

import pytest
import webdataset
from torch.utils.data import DataLoader, IterableDataset

from paft.integrations.sources import data_of
from tests.training.data.members import resumes_anywhere
from tests.training.data.test_stream import numbers


def of_webdataset(folder, **options):
    for shard in range(3):
        with webdataset.TarWriter(f"{folder}/{shard}.tar") as writer:
            for n in range(shard, 24, 3):
                writer.write({"__key__": str(n), "json": {"n": n}})
    files = webdataset.WebDataset(f"{folder}/{{0..2}}.tar", **options or {"shardshuffle": 3})
    return files.shuffle(5).decode().map(lambda sample: sample["json"])


def of_mosaic(folder):
    streaming = pytest.importorskip("streaming")
    with streaming.MDSWriter(out=folder, columns={"n": "int"}) as writer:
        for n in range(24):
            writer.write({"n": n})
    return streaming.StreamingDataset(local=folder, batch_size=4, shuffle=True)


def of_litdata(folder):
    litdata = pytest.importorskip("litdata")
    cache = litdata.streaming.Cache(folder, chunk_size=8)
    for n in range(24):
        cache[n] = {"n": n}
    cache.done()
    cache.merge()
    return litdata.StreamingDataset(folder, shuffle=True)


@pytest.mark.parametrize("make", [of_webdataset, of_mosaic, of_litdata])
def test_each_epoch_has_every_sample_in_an_order_of_its_own_across_resumes(tmp_path, make):
    loader = DataLoader(make(str(tmp_path)), 4, collate_fn=numbers)
    seen = [n for batch in resumes_anywhere(data_of(loader, 1, 1), 12, [2, 6, 9]) for n in batch]
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24))
    assert seen[:24] != seen[24:]


def test_resampled_files_restore_under_a_web_loader(tmp_path):
    endless = of_webdataset(tmp_path, resampled=True, shardshuffle=False)
    loader = webdataset.WebLoader(endless, batch_size=4, collate_fn=numbers)
    assert len({str(batch) for batch in resumes_anywhere(data_of(loader, 1, 1), 9, [7])}) == 9


class Told(IterableDataset):
    """Like those of Mosaic and LitData, it has a state only with its loader's help."""

    start = reads = 0

    def __iter__(self):
        for n in range(self.start, 99):
            Told.reads += 1
            yield {"n": n}

    def state_dict(self, given):
        return {"start": given}

    def load_state_dict(self, state):
        self.start = state["start"]


class Telling(DataLoader):
    def __iter__(self):
        self.given = self.dataset.start
        for batch in super().__iter__():
            self.given += len(batch)
            yield batch

    def state_dict(self):
        return self.dataset.state_dict(self.given)

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state)


def test_a_loader_that_has_the_state_is_restored_from_it():
    data, Told.reads = data_of(Telling(Told(), 2, collate_fn=numbers), 1, 1), 0
    assert resumes_anywhere(data, 20, [19]) == [[n, n + 1] for n in range(0, 40, 2)]
    assert Told.reads < 50
