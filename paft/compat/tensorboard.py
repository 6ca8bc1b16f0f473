"""What TensorBoard's writer does not publish."""

from pathlib import Path
from typing import Any


def file_of(writer: Any) -> Path:
    """To which torch's ``FileWriter`` writes."""
    return Path(writer.event_writer._file_name)
