from pathlib import Path


def _status(key):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key))
    return 1024 * int(line.split()[1])


def resident_bytes():
    return _status("VmRSS")


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def peak_resident_bytes():
    return _status("VmHWM")
