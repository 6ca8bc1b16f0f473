"""Every patch and private name of torch, `datasets` and the C library."""

IMPORTED_BY_OPTIMIZERS = "torch._dynamo"  # when the first is made, which takes seconds
