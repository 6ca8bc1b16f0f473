"""Plans, votes, commits and membership: state machines with no clock, socket or torch."""
