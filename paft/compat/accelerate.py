"""What Accelerate does not publish."""

import sys
from collections.abc import Mapping
from typing import Any


def accelerator_state() -> Mapping[str, Any]:
    """Empty until the script makes an ``Accelerator``. ``AcceleratorState()`` would write to it."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState._shared_state if module else {}
