import sys

from tests import jobs

FORGETFUL = """
optimizer.param_groups[0]["eps"] *= 2 if "warm" in vars(sys) else 1
sys.warm = True  # state that the job was never told of
"""


def test_chaos_finds_state_that_a_script_left_out_and_spares_its_checkpoints(tmp_path):
    script = jobs.script_words(tmp_path, steps=8, checkpoints=True, hooks={"body": FORGETFUL})
    words = [sys.executable, jobs.ROOT / "scripts" / "chaos.py", "--faults", "3", *script]
    run = jobs.finish(jobs.start(words, tmp_path, TMPDIR=str(tmp_path)), tmp_path, code=1)
    assert "the samples agree in all 8 steps" in run.output
    assert "the weights DIFFER from step" in run.output
    assert not (tmp_path / "checkpoints").exists()
