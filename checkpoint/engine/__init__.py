"""The engine under `Checkpointer` and a job, and the policy of each."""
