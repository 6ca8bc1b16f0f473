"""The signals with which schedulers end a job, or warn it. They go to all of its processes."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
