"""Writes event logs whose true accounts are known."""

from collections import Counter

import msgspec

from paft import events


class Log:
    """A scripted run: each method moves the clock and logs what the coordinator would."""

    def __init__(self, run_dir, replicas=3, replica_size=1, buildings=""):
        self.run_dir, self.replicas, self.replica_size = run_dir, replicas, replica_size
        self.now = self.committed_at = 1_800_000_000.0
        self.step, self.buildings = 0, buildings
        self.lives = Counter()
        run_dir.mkdir(exist_ok=True)

    def add(self, event, after=0.0):
        self.now += after
        event.time = self.now
        with (self.run_dir / events.LOG_NAME).open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")
        return self

    def launch(self, after=0.0, startup=2.0, step=0, command=("train.py",)):
        shape = {"replicas": self.replicas, "replica_size": self.replica_size}
        self.add(events.CoordinatorStarted(epoch=1, restarted=False), after)
        self.add(events.RunStarted(format=1, command=list(command), **shape))
        for replica in range(self.replicas):
            self.restart(replica, restart=False)
        return self.begin(step, startup, rollback=False)

    def begin(self, step, after, rollback=True, **fields):
        began = events.Began(
            step=step,
            branch="b",
            source="storage" if step else "scratch",
            replicas=list(range(self.replicas)),
            rollback=rollback,
            lost_steps=max(self.step - step, 0),
            **fields,
        )
        self.add(began, after)
        self.step, self.committed_at = step, self.now
        return self

    def commit(self, seconds=1.0, count=1, replicas=None, microbatches=12, **fields):
        """``seconds`` counts from the commit before, whatever was logged in between."""
        lines = []
        for _ in range(count):
            self.step += 1
            self.now = self.committed_at = self.committed_at + seconds
            event = events.Committed(
                time=self.now,
                step=self.step,
                replicas=replicas or self.replicas,
                microbatches=microbatches,
                seconds=seconds,
                **fields,
            )
            lines.append(msgspec.json.encode(event) + b"\n")
        with (self.run_dir / events.LOG_NAME).open("ab") as file:
            file.writelines(lines)
        return self

    def lose(self, replica, after=0.0, kind="killed", text="SIGKILL", member=True, **fields):
        cause = events.Cause(kind, text, rank=0, slot=f"0/{replica}", **fields)
        lost = events.ReplicaLost(
            replica=replica,
            life=self.lives[replica],
            step=self.step + 1,
            cause=cause,
            member=member,
        )
        return self.add(lost, after)

    def restart(self, replica, after=0.0, restart=True):
        self.lives[replica] += 1
        slots, building = [f"0/{replica}"], self.buildings[replica : replica + 1]
        if building:
            self.slot(slots[0], "active", building_name=building)
        started = events.ReplicaStarted(replica, self.lives[replica], slots, restart, building)
        return self.add(started, after)

    def heal(self, replica, after=0.0):
        healed = events.Healed(
            replica=replica, life=self.lives[replica], step=self.step, donors=[0], seconds=after
        )
        return self.add(healed, after)

    def slot(self, slot, state, **fields):
        rack = int(slot.partition("/")[0])
        return self.add(events.SlotChanged(slot=slot, rack=rack, building=0, state=state, **fields))

    def finish(self, outcome="done", exit_code=0, saving=0.0, ending=0.0):
        self.add(events.Finished(step=self.step, outcome=outcome), saving)
        return self.add(events.RunEnded(exit_code=exit_code), ending)


def with_a_kill(run_dir, **cause):
    """24 steps of 1 s after 2 s of start-up. The kill costs 0.5 + 2 x 0.5 + 0.25 s."""
    log = Log(run_dir).launch().commit(count=10)
    log.lose(1, after=0.5, **cause).restart(1).commit(1.5, replicas=2, retries=1)
    log.commit(1.5, count=2, replicas=2).heal(1, after=0.5).commit(1.25, joiners=1)
    return log.commit(count=10)
