"""Expert, context and tensor parallelism, each through the loss of one rank and then of all."""

import json
import re

import pytest
import torch

from paft import events
from tests import jobs
from tests.checkpoint.ranks import on_ranks
from tests.collectives.orders import one_order
from tests.end_to_end.sharded import transformer
from tests.end_to_end.sharded.references import hashes

AS_OVER_NCCL = ["--preload", "tests.end_to_end.sharded.ordered"]
FAULTS = [
    "kill:replica=1,rank=1,step=3,phase=backward",
    "wipe:step=7,phase=reduce",
    "kill:replica=all,step=7,phase=vote",
]


def _calm(_, folder, layout):
    transformer.main(folder, layout)


@pytest.mark.parametrize(("layout", "in_order"), [("ep", True), ("cp", True), ("tp", False)])
@pytest.mark.slow
def test_faults_change_no_bit_and_the_result_is_plain_torchs(layout, in_order, tmp_path):
    on_ranks(2, _calm, str(tmp_path), layout)
    stormy = jobs.run(
        tmp_path / "stormy",
        script=transformer.__file__,
        replicas=2,
        flags=["--replica-size", "2", "--min-replicas", "2", *AS_OVER_NCCL * in_order],
        inject=FAULTS,
        layout=layout,
        checkpoints=str(tmp_path / "checkpoints"),
    )
    calm = jobs.Run(tmp_path, 0, "")
    assert hashes(stormy) == hashes(calm)
    assert [lost.cause.kind for lost in stormy.losses] == ["killed"] * 3
    assert [healed.replica for healed in stormy.events(events.Healed) if healed.step] == [1]
    assert [began.source for began in stormy.rollbacks] == ["storage"]
    if in_order:
        check_the_order(stormy)

    weights, losses = transformer.plain(layout)
    for record in calm.records("step"):
        assert record["loss"] == pytest.approx(losses[record["step"] - 1], rel=1e-5)
    for rank in range(2):
        for name, found in torch.load(stormy.folder / f"weights-1-{rank}.pt").items():
            whole = re.sub(r"(?<=own\.)\d", lambda own, at=2 * rank: str(at + int(own[0])), name)
            torch.testing.assert_close(found, weights[whole])


def check_the_order(run):
    """The stand-in has also held the heal up until its donor computed."""
    files = [file.read_text().splitlines() for file in run.folder.glob("launches-*")]
    ranks = [[tuple(json.loads(line)) for line in lines] for lines in files]
    one_order(ranks)
    assert len(ranks) == 10
    assert len(list(run.folder.glob("computed-*"))) >= 2
    # Of each rank's launches: the replica's in a backward pass, paft's, and the rest.
    kinds = ["".join("B" if one[0] == "group" else ".c"[one[-1]] for one in own) for own in ranks]
    assert all(re.search("cB+c", own) for own in kinds), "no bucket left during backward"
