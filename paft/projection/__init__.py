"""What a job would do on a cluster: the planner and the simulator."""
