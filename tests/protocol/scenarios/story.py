"""The simulation with nothing left to chance: a test places the faults, and reads what follows."""

import textwrap

from msgspec.structs import replace

from paft import events
from paft.events import Cause
from paft.protocol import signals
from paft.protocol.settings import JobSettings
from tests.protocol.simulation import World

FOR_EVER = 1e6


class Story(World):
    """A message takes 10 ms, and a microbatch 100 ms. A replica that ends is started again."""

    def __init__(self, replicas, *, size=1, min_replicas=1, steps=4, **settings):
        super().__init__(seed=0)
        self.replicas, self.size, self.faults_left = replicas, size, 0
        self.settings = JobSettings(steps, 6, **({"snapshot_every": 2} | settings))
        self.config = signals.Configure(replicas, replicas, min_replicas)
        self.endings, self.storage_is_broken = {}, False
        self.epoch_length, self.tasks, self.maps = None, {}, {}
        self.loss = self.group_failures = 0
        self.paces, self.triggers, self.lines = {}, [], []
        self.lengths = {}  # seconds, by item

    def when(self, phase, step, replica, then, *arguments, times=1):
        """``then(life, *arguments)``, as the replica (None: any) reaches that phase of the step."""
        self.triggers += [(phase, step, replica, then, arguments)] * times

    def reads(self, expected):
        self.run()
        assert "\n".join(self.lines) == textwrap.dedent(expected).strip()

    # What may happen to a life.

    def kill(self, life):
        self.lines.append(f"! replica {life.replica} is killed")
        self.end(life, "SIGKILL")

    def kill_all(self, _):
        for life in list(self.lives.values()):
            self.kill(life)

    def raises(self, life, microbatch=None):
        step = life.workers[0].rank.holds[1] + (microbatch is not None)
        self.lines.append(f"! replica {life.replica} raises")
        self.end(life, "", Cause("error", "ValueError", step=step, microbatch=microbatch))

    def stand_still(self, life, seconds, allowed=0.0):
        self.lines.append(f"! replica {life.replica} stands still")
        life.workers[0].rank.allow(allowed)
        return seconds

    def cut_off(self, life, seconds):
        self.lines.append(f"! replica {life.replica} is cut off for {seconds} s")
        self.cut(life, seconds)

    def flip_a_bit(self, life):
        self.lines.append(f"! replica {life.replica} has a flipped bit")
        self.corrupt.add(life)

    def kill_coordinator(self, _, after=0.0):
        def die():
            self.lines.append("! the coordinator dies")
            self.coordinator = None
            self.at(self.now + 1, self.restart_coordinator)

        self.at(self.now + after, die)

    def break_groups(self, _):
        self.lines.append("! connections between replicas fail")
        self.group_failures = 1

    def restart_with(self, life, **changes):
        usual, self.settings = self.settings, replace(self.settings, **changes)
        self.kill(life)
        self.settings = usual

    def tell(self, _, signal):
        self.lines.append(f"! {signal}")
        self.at(self.now, self.signal, signal)

    # In place of chance.

    def chance(self, probability):
        return probability >= 1

    def delay(self):
        return 0.01

    def pace(self, worker):
        return self.paces.get(worker.life.replica, 0.1)

    def item_seconds(self, worker, item):
        return self.lengths.get(item)

    def failpoint(self, worker, phase, step):
        here = [(phase, step, worker.life.replica), (phase, step, None)]
        due = {each[3]: each for each in self.triggers if each[:3] in here and not worker.index}
        seconds = 0
        for trigger in due.values():
            self.triggers.remove(trigger)
            seconds = trigger[3](worker.life, *trigger[4]) or seconds
        return seconds

    def did(self, worker, task, item):
        role = " as the leader" * worker.rank.leads
        self.lines.append(f"replica {worker.life.replica} does item {item}{role}")

    def over(self, signal):
        reason = signal.text.partition(": something")[0]  # its advice is too long for a line
        self.lines.append(f"over: {signal.outcome} {reason}".strip())
        self.done |= signal.outcome != "done"

    def finish(self, worker):
        worker.life.finished = True
        self.done |= worker.rank.leads

    def check_dismissal(self, life, cause):
        pass  # the transcript shows it

    def act(self, effect):
        match effect:
            case events.Began(step, _, source, replicas, rollback):
                verb = "rolled back" if rollback else "began"
                self.lines.append(f"{verb} after step {step}, from {source}, on {replicas}")
            case events.Committed(step, replicas, microbatches, _, retries):
                short = f", with {microbatches} microbatches" * (microbatches < 6)
                self.lines.append(f"step {step} on {replicas}{short}{', retried' * bool(retries)}")
            case events.ReplicaLost(replica, _, _, cause):
                self.lines.append(f"replica {replica} lost ({cause.kind}): {cause.text}")
            case events.Healed(replica, _, step, donors):
                self.lines.append(f"replica {replica} healed to step {step} from {donors}")
            case events.Waiting(step, replicas, needed):
                self.lines.append(f"step {step} waits, with {replicas} of {needed}")
            case events.Slow(replica, _, ratio):
                self.lines.append(f"replica {replica} is {ratio:.0f} times as slow")
            case events.Note(text):
                self.lines.append(text)
        super().act(effect)
