"""Every time limit and pause of this package, in seconds. A test holds their relations."""

# Storage
DOUBT_PAUSES = (0.02, 0.2)  # A stale cache may deny a file, so it is asked again after these.
PROGRESS_INTERVAL = 0.02  # Each report of progress costs a message, so they come no faster.
LISTING_PATIENCE = 10.0  # A restore that has a snapshot can do without silent storage.

# The writer
WRITER_POLL = 0.5  # Waits are counted in polls, so a time when both were stopped does not count.
WRITER_STOPPED = 5.0  # A writer that was stopped alone will not be continued.
WRITER_SILENCE = 600.0  # One request to a slow object store may take minutes.
WRITER_EXIT = 10.0  # A killed writer may be stuck in the kernel.

# The engine
CLOSE_PATIENCE = 30.0  # For the upload thread, once its writer has been interrupted.
FIRST_RETRY, LONGEST_RETRY = 0.1, 5.0  # A job's pause doubles: most failures are brief.
VANISHED_PATIENCE = 30.0  # A share may be mounted again before a job gives up its folder.
REMINDER_INTERVAL = 60.0  # A stuck copy or upload is told again, without flooding the log.
COPY_PATIENCE = 1800.0  # Swapping or a busy device slows a copy, but not for this long.

# Other replicas
# The publisher waits for a stripe as long as its own took, within these.
HELPER_PATIENCE = (2.0, 600.0)
HELPER_POLL = (0.01, 1.0)  # A helper's shortest and longest pause between looks for an order.

# Other hosts
NEIGHBOUR_PIECE = 0.02  # The longest that a snapshot on its way holds up other traffic on a link.
NEIGHBOUR_CONNECT = 3.0  # Enough for one lost packet to be sent again.
NEIGHBOUR_SILENCE = 10.0  # With no byte for so long, a connection is given up.
NEIGHBOUR_PATIENCE = 30.0  # A restore tries a host that has its snapshot, unless that is lost.

# Other ranks
PEER_PATIENCE = 1800.0  # As long as torch gives a collective.
PEER_REMINDER = 20.0  # The absent ranks are first named then, and later at doubling intervals.
ALONE_PATIENCE = 25.0  # Ranks that have not called a first save are then likely in a collective.
PEER_QUICK = 0.5  # A shorter wait is not worth a look for what may have gone wrong.
PEER_SURVEY = 10.0  # A peer's progress shows in a listing of all ranks' files, so that is rare.
# The shortest and longest pause between polls. It grows with the wait, as few waits are long.
ROLL_CALL_POLL = (0.0005, 0.2)
EXCHANGE_POLL = (0.001, 1.0)  # The shortest is for each rank, as all of them poll storage.
