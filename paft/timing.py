"""The time limits and heartbeats of a run, in seconds. A test holds their relations."""

# Heartbeats
TICK = 0.05  # A loop waits this long for input.
LONGEST_TICK = 0.5  # Any more was spent stopped, and counts against nobody.
REPLICA_BEAT = 0.25  # A status is also the retry of every lost message.
RANK_BEAT = 1.0  # Slower, as up to 64 ranks report to one.
GREETING_INTERVAL = 1.0  # Tells waiting members that the coordinator lives.
HOST_BEAT = 0.25  # Between a launcher's reports.
LEASE_RENEWAL = 0.4
FORK_SERVER_PING = 1.0
SUPERVISOR_TICK = 0.04  # A tick visits every life, so closer ones are skipped.
HANG_CHECK = 0.05  # Likewise for every member.

# Silence
HOST_SILENCE = 2.0  # Every step waits this long for a dead host, unless --host-timeout is given.
CONGESTED_SILENCE = 30.0  # The same, while a slow transfer fills the links.
CONGESTION = 5.0  # After that transfer last moved, until the links count as clear.
FROZEN_AFTER = 1.5  # A worker or a check may be stopped, as by a profiler.
STOPPED_AFTER = 1.5  # Likewise a fork server or a coordinator.
STUCK_AFTER = 60.0  # One of those that runs may fail to answer.
RANK_SILENCE = 5.0  # Then a rank no longer counts as waiting for others.
LAST_SILENCE = 30.0  # For the last intact replica: its loss costs a rollback.
COORDINATOR_MISSED = 10.0  # Then the terminal says so.
ORPHANED_AFTER = 6.0  # Then a member that is told to stop stores its state without a coordinator.
ORPHAN_STAGGER = 1.0  # Each member waits this much longer than the one before, as one is enough.
COORDINATOR_SILENCE = 120.0  # Then any member does so, and exits.
RELAY_SILENCE = 600.0  # For rank 0, which may hold the GIL through a compilation.
LAUNCHER_SILENCE = 600.0

# Hangs and links
MIN_HANG_TIMEOUT = 30.0
FIRST_HANG_TIMEOUT = 600.0  # A life's first step may compile and warm up.
LONG_WAIT = 3600.0  # Allowed for a restore, or the code after a break.
REGROUP_PAUSE = 0.5  # For news of a death to explain a failed group. It doubles.
ECHO_WAIT = 0.5  # For the death that caused another rank's connection error.
PROBE_PAUSE = 1.0  # Between one host's probes.
PROBE_PATIENCE = 1.5  # Enough for one lost packet to be sent again.
CONNECT_PATIENCE = 20.0  # For a gloo group. A dropped call must fail before it is taken for a hang.
ABORT_PATIENCE = 2.0  # For an aborted group to let go of its buffers, before others are made.
FETCH_AGAIN = 1.0  # A request or a post may have been lost.
TORCHRUN_PATIENCE = 600.0  # For all its ranks to start.

# Starts, rollbacks and new coordinators
GATHER_HOSTS = 2.0  # So that replicas get hosts of their own.
GATHER_AT_LAUNCH = 30.0  # For replicas that are starting, once one is ready.
GATHER_AT_ROLLBACK = 2.0  # A late one can heal instead.
EXPECTED_FOR = 3.0  # A replica with no slots is still waited for.
LAST_HEAL = 2.0  # For a joiner to show that it had all when its last donor died.
SHORT_HANDED = 3600.0  # For --min-replicas.
RECONNECTION = 3.0  # For launchers to find a new coordinator.
WAIT_FOR_ALL = 10.0  # For its missing members, once an intact one has reported.
WAIT_FOR_ANY = 30.0  # For an intact one, before a rollback.
LEASE_LIVE = 5.0  # A lease that was renewed since then is live.
MISSING_FOR = 1.0  # Before a run directory is made again: `rm -r` may still be at work.
STAND_IN_AFTER = 1.0  # Of waiting for the store, after which a thread answers for it.
FIRST_BACKOFF = 0.25  # Before a replica's third try. It doubles.
LONGEST_BACKOFF = 8.0
START_UP_PAUSE = 1.0  # The same failure may await the other replicas.
CHECK_PAUSE = 1.0  # After a slot's failed health check. It doubles.
CHECK_PATIENCE = 600.0  # For the slot to fall vacant and the check to end.

# Copies of snapshots
COPIES_AFTER = 10.0  # Without a second replica on other hosts, as one that restarts is back sooner.
COPY_TRIED_FOR = 10.0  # Then a fetch that keeps failing is told of. A lost host is found sooner.
COPY_PAUSES = (0.5, 300.0)  # The first after a failure, and the longest that it doubles to.
LOOK_PER_RANK = 0.0002  # Between the supervisor's looks at copies, each of which visits every rank.

# Elections
ELECT_AFTER = 0.7  # Without orders, until a launcher looks at the coordinator's lease.
ELECTION_POLL = 0.1
LEASE_LAPSE = 1.5  # A lease in the run directory that stays unrenewed for so long has lapsed.
ETCD_LEASE = 2  # Likewise in etcd, whose shortest it is.
ETCD_PATIENCE = 2.0  # For one endpoint to answer.
LEASE_TRUSTED = 8.0  # A coordinator goes on committing for so long after etcd last confirmed it.
NEWCOMER_WAIT = 3.0  # A host from outside the job lets those in it stand first.
STORE_RETURN = 4.0  # For a coordinator that waits for its store to find it back, as others have.
FORMER_HOST = 0.5  # For the host of a coordinator whose lease has lapsed to find the next.
OFFERED_FOR = 1.0  # A coordinator that hears only a minority of hosts offers its place.
LOOK_UP_PAUSE = 1.0  # Between look-ups of a silent coordinator's name.
REFUSED_FOR = 3.0  # Handshakes that fail for so long show another secret.
LATE_HOST = 25.0  # Without a coordinator, until a host believes that its run has finished.

# Power
POWER_BEAT = 0.25  # Between a host's changes of its devices' limits.
POWER_LOGGED = 10.0  # Between records of the draw.
POWER_LOGGED_MOVING = 1.0  # The same, while limits move.
LEDGER_PATIENCE = 5.0  # For a neighbouring launcher to put back a limit that a crash left.
CUDA_PATIENCE = 60.0  # For torch to name the GPUs.
PUT_BACK_PATIENCE = 20.0  # For NVML to put limits back; then the next launch does.

# Endings
PARTING = 20.0  # For the script of a replica that leaves in order to run its exit handlers.
STORAGE_PATIENCE = 300.0  # A rollback or the last save waits for storage.
UPLOAD_PATIENCE = 60.0  # A failing script without a launcher gives its last upload.
RECORD_PATIENCE = 5.0  # An ending job gives the record of its last update, which is small.
UPLOAD_WAIT = 60.0  # A retirement waits for that replica's upload.
DRAIN_PATIENCE = 15.0  # Enough for a coordinator to restart.
EXIT_PATIENCE = 60.0  # For scripts to exit once the job has failed.
FINAL_PLAN_PATIENCE = 10.0  # For all to hear an embedded coordinator's last word.
LAST_REPORT_PATIENCE = 3.0  # For the coordinator to hear that this host has gone.
STACK_WAIT = 2.0  # For a hung rank to write its stacks.
ALERT_PATIENCE = 30.0  # For one call of --on-event, and at the end for all that are left.
DEBUGGING = 365 * 86400.0  # Under --debug, in place of the limits on a script.
OPEN_LINE = 2.0  # For a line of output to end, before another writer cuts it.
OUTPUT_PATIENCE = 2.0  # For output to be taken, once the launcher has been told to go.
