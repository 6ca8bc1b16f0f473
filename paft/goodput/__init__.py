"""Accounting of a run's time, the planner and the simulator."""
