"""The coordinator's side of the protocol. `machine` is its entry, and `state` owns its state."""
