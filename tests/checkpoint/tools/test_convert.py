import io
import json
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.state_dict import get_state_dict

from paft import checkpoint
from paft.checkpoint import CheckpointError
from paft.checkpoint.store.storage import Storage
from paft.checkpoint.tools.exporting import export
from paft.checkpoint.tools.importing import read_source

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path}"  # Written by a thread, which is quicker to start.


def training(seed, steps=2):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 6))
    model[2].weight = model[0].weight
    groups = [{"params": model[1].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    train(state, steps)
    return state


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.arange(6)).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["optimizer"].zero_grad()


def dicts(state):
    return {name: value.state_dict() for name, value in state.items()}


def save(url, state, step=1):
    with checkpoint.Checkpointer(url) as saver:
        saver.save(step, state)
    return Storage(url)


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def assert_trains_on_alike(restored, original):
    for state in (restored, original):
        train(state, 3)
    assert_same(restored["model"].state_dict(), original["model"].state_dict())


def test_safetensors_holds_the_model_with_its_tied_weights_once(url, tmp_path):
    state, other = training(0), training(1)["model"]
    step, path = export(save(url, state), tmp_path / "out")
    assert (step, path) == (1, tmp_path / "out" / "model.safetensors")
    assert "2.weight" not in safetensors.torch.load_file(path)
    safetensors.torch.load_model(other, path)
    assert_same(other.state_dict(), state["model"].state_dict())
    imported = read_source(tmp_path / "out")["model"]
    assert_same(imported, other.state_dict())
    assert imported["2.weight"] is imported["0.weight"]


def test_an_export_has_the_permissions_of_any_new_file(url, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o1777)
    (shared / "other").touch()
    _, path = export(save(url, training(0)), shared / "model.safetensors")
    assert path.stat().st_mode == (shared / "other").stat().st_mode


def test_transformers_loads_an_export_and_its_own_shards_import(url, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    config.save_pretrained(tmp_path / "out")
    export(save(url, {"model": model}), tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight

    model.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    imported = read_source(tmp_path / "shards", ties={"lm_head.weight": "transformer.wte.weight"})
    assert_same(imported["model"], model.state_dict())


def test_an_entry_is_picked_by_its_path_and_what_is_left_out_is_told(url, tmp_path):
    storage = save(url, {"model": {"actor": {"w": torch.ones(2), "note": "x"}, "critic": {}}})
    told = []
    _, path = export(storage, tmp_path / "a.safetensors", entry="model/actor", tell=told.append)
    assert_same(safetensors.torch.load_file(path), {"w": torch.ones(2)})
    assert told[0].endswith("left out: note")
    with pytest.raises(CheckpointError, match="no entry 'judge'; choose from actor, critic"):
        export(storage, tmp_path / "b.safetensors", entry="model/judge")


def test_an_export_overwrites_nothing_and_leaves_nothing_when_it_fails(url, tmp_path):
    storage = save(url, {"model": {"w": torch.ones(2, dtype=torch.complex128)}})
    (tmp_path / "model.safetensors").write_text("mine")
    for format in ("safetensors", "dcp"):
        with pytest.raises(CheckpointError, match="exists already"):
            export(storage, tmp_path, format)
    with pytest.raises(CheckpointError, match="use --format dcp"):
        export(storage, tmp_path / "new.safetensors")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_dcp_loads_an_export_and_trains_on_alike(url, tmp_path):
    state, other = training(0), training(1)
    export(save(url, state), tmp_path / "out", "dcp")
    dcp.load(other, checkpoint_id=tmp_path / "out")
    assert_trains_on_alike(other, state)


def by_name(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return dicts(state) | {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("form", [dicts, by_name])
@pytest.mark.parametrize("write", [torch.save, lambda s, path: dcp.save(s, checkpoint_id=path)])
def test_an_import_restores_and_trains_on_alike(url, tmp_path, write, form):
    state, fresh = training(0), training(1, steps=0)
    write(form(state), tmp_path / "source")
    save(url, read_source(tmp_path / "source"))
    with checkpoint.Checkpointer(url) as saver:
        saver.restore(fresh)
    assert_trains_on_alike(fresh, state)


def test_the_keys_of_a_wrapped_model_lose_their_prefixes(tmp_path):
    torch.save(OrderedDict({"_orig_mod.module.w": nn.Parameter(torch.ones(1))}), tmp_path / "m.pt")
    assert list(read_source(tmp_path / "m.pt")["model"]) == ["w"]


def edit_metadata(folder, edit):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_the_shards_of_a_dcp_tensor_are_joined_and_must_cover_it(tmp_path):
    whole = torch.arange(15, dtype=torch.bfloat16).view(5, 3)
    dcp.save({"w": whole[:2].clone(), "rest": whole[2:].clone()}, checkpoint_id=tmp_path)

    def join(metadata):
        described, places = metadata.state_dict_metadata, metadata.storage_data
        (chunk,) = described.pop("rest").chunks
        chunk.offsets, described["w"].size = torch.Size([2, 0]), whole.shape
        described["w"].chunks.append(chunk)
        places[MetadataIndex("w", [2, 0])] = places.pop(MetadataIndex("rest", [0, 0]))

    edit_metadata(tmp_path, join)
    assert_same(read_source(tmp_path)["model"], {"w": whole})
    edit_metadata(tmp_path, lambda metadata: metadata.state_dict_metadata["w"].chunks.pop())
    with pytest.raises(CheckpointError, match="do not cover"):
        read_source(tmp_path)


class Touches:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickled_code_is_run(tmp_path):
    marker, weights = tmp_path / "ran", {"w": torch.ones(1)}
    torch.save({"model": weights, "extra": Touches(marker)}, tmp_path / "m.pt")
    with pytest.raises(CheckpointError, match="only running pickled code"):
        read_source(tmp_path / "m.pt")

    folder = tmp_path / "dcp"
    dcp.save({"model": weights, "extra": Touches(marker)}, checkpoint_id=folder)
    edit_metadata(folder, lambda metadata: setattr(metadata, "storage_meta", Touches(marker)))
    with pytest.raises(CheckpointError, match="leave it out with --skip extra"):
        read_source(folder)
    assert_same(read_source(folder, skip=["extra"]), {"model": weights})
    assert not marker.exists()


@pytest.mark.parametrize("save", [torch.save, lambda x, to: dcp.save(x, checkpoint_id=to)])
def test_numpys_values_come_along_but_no_array_of_objects(tmp_path, save):
    grid = np.arange(6.0).reshape(2, 3)
    extra = {"rng": np.random.RandomState(0).get_state(), "best": np.float32(0.5)}
    extra |= {"turned": grid.T, "swapped": grid.astype(">i2"), "empty": np.zeros((0, 2))}
    extra |= {"names": np.array(["cat", "é"]), "name": np.str_("dog"), "done": np.True_}
    save({"model": {"w": torch.ones(1)}, "extra": extra}, tmp_path / "good")
    state = read_source(tmp_path / "good")
    with checkpoint.Checkpointer(tmp_path / "job") as checkpointer:
        checkpointer.save(1, state)
    found = checkpoint.load(tmp_path / "job")["extra"]
    assert found.pop("names") == extra.pop("names").tolist()
    np.testing.assert_equal(found, extra)

    marker = tmp_path / "ran"
    save({"model": {"w": torch.ones(1)}, "extra": np.array([Touches(marker)])}, tmp_path / "bad")
    with pytest.raises(CheckpointError, match="only running pickled code"):
        read_source(tmp_path / "bad")
    assert not marker.exists()


def test_a_source_cannot_name_files_outside_its_folder(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path / "dcp")
    outside = {MetadataIndex("w", [0]): _StorageInfo("../other.distcp", 0, 1)}
    edit_metadata(tmp_path / "dcp", lambda metadata: setattr(metadata, "storage_data", outside))
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "../other.safetensors"}}))
    for source in (tmp_path / "dcp", index):
        with pytest.raises(CheckpointError, match="lies outside"):
            read_source(source)


def pickled(value):
    torch.save(value, data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.pt", b"", "is damaged, or is not"),
        ("m.pt", b"version https://git-lfs", "is damaged, or is not"),
        ("m.pt", pickled({"w": torch.ones(9)})[:-40], "is damaged, or is not"),
        ("m.pt", pickled([1, 2]), "give --entry"),
        ("m.pt", pickled({}), "nothing to import"),
        ("m.bin", safetensors.torch.save({"w": torch.ones(9)})[:-4], "not a whole safetensors"),
        (".metadata", pickle.dumps({"a": 1}), "not a torch.distributed.checkpoint"),
        (".metadata", b"\x80\x04\x95", "not a torch.distributed.checkpoint"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_imported_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        read_source(tmp_path / name)
