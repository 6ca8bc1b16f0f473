"""Everything particular to CUDA: pinning a staging buffer, and copying into it on a side stream."""

from collections.abc import Sequence

import torch

from ..errors import CheckpointError

_PORTABLE = 1


def pin(memory: torch.Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):  # A new thread would make a context on device 0.
        code = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)
    if int(code):
        raise CheckpointError(
            f"cannot pin {memory.nbytes:,} bytes of shared memory for CUDA (error {int(code)})"
        )


def unpin(memory: torch.Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class CopyStreams:
    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def follow(self, devices: set[torch.device]) -> None:
        """On the training thread: order later copies after the work that it has queued."""
        for device in devices:
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))

    def copy(
        self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], devices: set[torch.device]
    ) -> None:
        """Copy each source to its destination, and wait for that and for what `follow` saw."""
        for device in devices:
            stream = self._streams[device]
            with torch.cuda.device(device), torch.cuda.stream(stream):
                for destination, source in pairs:
                    if source.device == device:
                        destination.copy_(source, non_blocking=True)
                stream.synchronize()
