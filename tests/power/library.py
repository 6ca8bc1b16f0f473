"""A stand-in for libnvidia-ml, written from NVML's reference. The real nvidia-ml-py calls it.

Its GPUs are files, since a limit outlasts the process that set it. As the reference says: limits
are in milliwatts and must lie within the device's constraints, setting one needs root, and every
call needs an `nvmlInit` that has not had its `nvmlShutdown`.
"""

import ctypes
import json
import time
from pathlib import Path

SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NO_PERMISSION, GPU_IS_LOST = 0, 1, 2, 4, 15
SW_POWER_CAP = 0x4
LEAST, RATED, MOST = 100_000, 400_000, 450_000
UUIDS = ["GPU-cc02", "GPU-aa00", "GPU-bb01"]  # in NVML's order


class Library:
    def __init__(self, folder):
        self.folder, self.sessions = Path(folder), 0

    def history(self, uuid):
        """Each limit that it was given, after the time."""
        path = self.folder / uuid
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def limit(self, uuid):
        return [(0, RATED), *self.history(uuid)][-1][1]

    def limits(self):
        return [self.limit(uuid) for uuid in UUIDS]

    def give(self, uuid, milliwatts):
        with (self.folder / uuid).open("a") as file:
            file.write(json.dumps([time.monotonic(), milliwatts]) + "\n")

    def nvmlInitWithFlags(self, flags):
        self.sessions += 1
        return SUCCESS

    def nvmlShutdown(self):
        self.sessions -= 1
        return SUCCESS

    def __getattr__(self, name):
        answer = object.__getattribute__(self, name.replace("nvmlDevice", "_", 1))

        def call(*arguments):
            if self.sessions <= 0:
                return UNINITIALIZED
            if isinstance(handle := arguments[0], ctypes._Pointer):
                uuid = UUIDS[ctypes.cast(handle, ctypes.c_void_p).value - 1]
                if (self.folder / f"{uuid}.lost").exists():
                    return GPU_IS_LOST
                arguments = uuid, *arguments[1:]
            return answer(*(getattr(each, "_obj", each) for each in arguments)) or SUCCESS

        return call

    def _GetCount_v2(self, count):
        count.value = len(UUIDS)

    def _GetHandleByIndex_v2(self, index, handle):
        ctypes.c_void_p.from_buffer(handle).value = index.value + 1

    def _GetUUID(self, uuid, text, length):
        text.value = uuid.encode()

    def _GetPowerManagementLimitConstraints(self, uuid, least, most):
        least.value, most.value = LEAST, MOST

    def _GetPowerManagementDefaultLimit(self, uuid, limit):
        limit.value = RATED

    def _GetPowerManagementLimit(self, uuid, limit):
        limit.value = self.limit(uuid)

    def _SetPowerManagementLimit(self, uuid, limit):
        if (self.folder / "unprivileged").exists():
            return NO_PERMISSION
        if not LEAST <= limit.value <= MOST:
            return INVALID_ARGUMENT
        return self.give(uuid, limit.value)

    def _GetPowerUsage(self, uuid, usage):
        usage.value = self.limit(uuid) - 1000

    def _GetCurrentClocksThrottleReasons(self, uuid, reasons):
        reasons.value = SW_POWER_CAP

    def _GetClockInfo(self, uuid, kind, clock):
        clock.value = self.limit(uuid) // 250

    def _GetMaxClockInfo(self, uuid, kind, clock):
        clock.value = 2000
