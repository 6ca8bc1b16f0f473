"""The costs that a real run had, as inputs for a simulation."""

from pathlib import Path

from paft.goodput.accounting import account
from paft.goodput.log import NoRunError


def measured_costs(run_dir: Path) -> dict[str, float]:
    """``Scenario``'s fields, for those costs that the run has paid."""
    try:
        costs = account(run_dir).costs
    except NoRunError as error:
        raise ValueError(f"--costs-from: {error}") from None
    found = {
        "stall_seconds": costs.stall_seconds,
        "restart_seconds": costs.rejoin_seconds or costs.rollback_seconds,
        "save_stall_seconds": costs.checkpoint_stall_seconds,
    }
    if all(seconds is None for seconds in found.values()):
        raise ValueError(
            f"--costs-from: the run in {run_dir} had no fault and no checkpoint to measure; "
            "make one with `paft run --inject kill:step=20 ...`."
        )
    return {name: seconds for name, seconds in found.items() if seconds is not None}
