"""transformers' ``Trainer``, and its subclasses, as a paft job. See docs/transformers.md."""

from paft.integrations.transformers import versions  # noqa: F401 (before what needs a version)
from paft.integrations.transformers.trainer import FaultTolerant, Trainer

__all__ = ["FaultTolerant", "Trainer"]
