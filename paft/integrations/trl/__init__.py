"""What ``FaultTolerant`` adds for TRL's ``GRPOTrainer`` and ``RLOOTrainer``. See docs/rl.md."""
