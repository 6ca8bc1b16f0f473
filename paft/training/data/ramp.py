"""A batch size that a function of the script gives for each step."""

from collections.abc import Callable

from paft.training.arguments import whole
from paft.training.errors import JobError

_TRIED = 100_000  # steps whose size is tried before the first, so that a bad one shows at once


class Ramp:
    def __init__(self, batch_size: Callable[[int], int], microbatch_size: int, ranks: int) -> None:
        self._batch_size, self._shape = batch_size, (microbatch_size, ranks)
        self._last = 1
        self._promised: dict[int, int] = {}  # by step

    def begin(self, last: int) -> None:
        self._last = max(1, last)
        for step in range(1, min(self._last, _TRIED) + 1):
            self.of(step)

    def of(self, step: int) -> int:
        """Its microbatches. The function may have no answer beyond the job's last step."""
        step = min(step, self._last)
        name = f"batch_size({step})"
        return microbatches_in(name, whole(name, self._batch_size(step)), *self._shape)

    def promise(self, step: int) -> int:
        self._promised = {step: self.of(step)}
        return self._promised[step]

    def check(self, step: int) -> None:
        """A step is sized before the update ahead of it, but after that update in a resume."""
        if self._promised.get(step, now := self.of(step)) != now:
            raise JobError(
                f"batch_size({step}) has given two different sizes, so a fault would change the "
                "run; let the function depend on the step's number alone"
            )


def microbatches_in(name: str, samples: int, microbatch_size: int, ranks: int) -> int:
    unit = microbatch_size * ranks
    count, rest = divmod(samples, unit)
    if rest:
        times = f" x {ranks} ranks" if ranks > 1 else ""
        nearest = " or ".join(str(n * unit) for n in (count, count + 1) if n)
        raise ValueError(
            f"{name}={samples} is not a multiple of microbatch_size={microbatch_size}{times}; "
            f"try {nearest}."
        )
    return count
