"""A ceiling on the power that a job draws: the rule that sets limits, and the devices."""
