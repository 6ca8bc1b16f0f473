"""Groups that can be aborted, over gloo or NCCL."""
