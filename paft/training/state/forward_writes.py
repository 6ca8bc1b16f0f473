"""What a forward pass writes that the tracker leaves out: parameters, and running statistics."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from torch import Tensor, nn

from paft.compat.modules import buffers_of, statistics_of
from paft.compat.tensors import local, versions
from paft.training.errors import JobError
from paft.training.state import forms
from paft.training.state.owners import Key, Value, spell

SURVEYED_BYTES = 256 << 20


class ParameterWrites:
    """Parameters that are clamped, masked, rescaled, or set from the first data.

    A write can be undone only from a copy. Those that are known to be written get one.
    """

    def __init__(self, parameters: Mapping[Key, Tensor]) -> None:
        self.by_key = parameters
        self._keys = {id(parameter): key for key, parameter in parameters.items()}
        self._copies: dict[Key, Tensor] = {}
        self._versions: list[int] | None = None  # None outside the inner loop

    def begin_step(self, known: Collection[Key], *, survey: bool) -> None:
        """A survey copies the others too, to learn which are written."""
        self._copies = {}
        room = SURVEYED_BYTES
        for key in sorted(self.by_key, key=lambda key: self.by_key[key].nbytes) if survey else ():
            if (room := room - self.by_key[key].nbytes) >= 0:
                self._copies[key] = self.by_key[key].detach().clone()
        for key in (key for key in known if key in self.by_key and key not in self._copies):
            self._copies[key] = self.by_key[key].detach().clone()
        self._versions = versions(self.by_key.values())

    def end_step(self) -> None:
        self._copies, self._versions = {}, None

    def before_access(self, parameter: Tensor, secure: Callable[[], None]) -> None:
        """``secure`` ends all reading of the parameters in the background."""
        if (key := self._keys.get(id(parameter))) and key not in self._copies:
            secure()
            if self._versions is not None:
                self._copies[key] = parameter.detach().clone()

    def take(self) -> dict[Key, tuple[Value, bool]]:
        """What batches have written, and whether that could be undone, as it now is."""
        after, found = versions(self.by_key.values()), {}
        counted: set[Key] = set()
        if self._versions is not None and after != self._versions:
            pairs = zip(self.by_key, after, self._versions, strict=True)
            counted = {key for key, now, before in pairs if now != before}
        for key in counted | self._copies.keys():
            live, copy = self.by_key[key].detach(), self._copies.get(key)
            if copy is not None and (copy.shape, copy.dtype) != (live.shape, live.dtype):
                raise JobError(
                    f"a batch changed the shape or type of {spell(key)}; make that change after "
                    "optimizer.step(), so that every replica makes it"
                )
            if copy is None or key in counted or not forms.same(copy, live):
                found[key] = Value("parameter", live.clone()), copy is not None
                if copy is not None:
                    live.copy_(copy)
        if found:
            self._versions = versions(self.by_key.values())
        return found

    def value(self, key: Key) -> Value:
        if key not in self._copies:
            self._copies[key] = self.by_key[key].detach().clone()
        return Value("parameter", self._copies[key])

    def put(self, key: Key, value: Value) -> None:
        self.by_key[key].detach().copy_(value.form)
        self._versions = versions(self.by_key.values())


class Statistics:
    """Those of norm layers. Every pass writes them, so each commit takes one pass's."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # Held by name, because a module may replace its buffer rather than write into it.
        self._places = [(module, name) for module in modules for name in statistics_of(module)]

    def live(self) -> list[Tensor]:
        tensors = (buffers_of(module).get(name) for module, name in self._places)
        return [local(t) for t in tensors if t is not None and not nn.parameter.is_lazy(t)]

    def copy(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.live()]

    def load(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.live(), values, strict=True):
            tensor.copy_(value)
