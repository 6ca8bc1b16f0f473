"""torchtitan's trainer as a paft job. See docs/torchtitan.md."""

from importlib import metadata

from paft.integrations.versions import require

_WORKS = "0.3", "0.3"
_NEEDS = {
    "torchtitan.components.dataloader:": ["ParallelAwareDataloader"],
    "torchtitan.components.metrics:MetricsProcessor": ["_build_metric_logger"],
    "torchtitan.train:": ["ConfigManager", "main"],
    "torchtitan.trainer:Trainer": [
        "train()",
        "train_step",
        "should_continue_training()",
        "batch_generator(data_iterable)",
        "forward_backward_step(input_dict, labels, global_valid_tokens)",
    ],
}


def require_version() -> None:
    try:
        require("torchtitan", metadata.version("torchtitan"), _WORKS, _NEEDS)
    except metadata.PackageNotFoundError:
        raise SystemExit(
            f"torchtitan is not installed: pip install 'torchtitan=={_WORKS[1]}.*'"
        ) from None
    except ImportError as error:
        raise SystemExit(str(error)) from None
