"""Lightning's ``Trainer.fit`` as a paft job. See docs/lightning.md."""

from paft.integrations.lightning.strategy import Strategy

__all__ = ["Strategy"]
