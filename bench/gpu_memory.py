"""How much GPU memory a command takes, as the driver counts it: its context and kernels too."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator

INTERVAL = 0.02  # seconds between samples


def open_meter() -> Callable[[], int] | None:
    """Gives the bytes in use on all GPUs together; containers often hide each process's share."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    count = ctypes.c_uint()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return None

    def used(index: int) -> int:
        device, total_free_used = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
        nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
        nvml.nvmlDeviceGetMemoryInfo(device, total_free_used)
        return int(total_free_used[2])

    return lambda: sum(map(used, range(count.value)))


@contextlib.contextmanager
def watch() -> Iterator[list[int]]:
    """Samples the bytes taken since the start. There are no samples without NVML."""
    samples: list[int] = []
    meter = open_meter()
    if not meter:
        yield samples
        return
    before, done = meter(), threading.Event()

    def sample() -> None:
        while not done.wait(INTERVAL):
            samples.append(meter() - before)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def held_for(seconds: float, samples: list[int]) -> int | None:
    """The most that was held for so long; for 0 seconds, the peak."""
    rank = round(seconds / INTERVAL)
    level = sorted(samples, reverse=True)[rank] if rank < len(samples) else 0
    return level if level > 0 else None
