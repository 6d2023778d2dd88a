"""Finds the process's OpenMP runtime, and undoes its binding of the calling thread.

With OMP_PROC_BIND or its like, importing torch binds the main thread to one CPU. Every thread and process that it
starts inherits that, and would take it for the user's own mask.
"""

import ctypes
import os

_ENTRY_POINTS = ("GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num")
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def entry_points() -> list[int]:
    """Return the addresses of the functions with which our pool can use torch's threads, if there are any."""
    runtime = ctypes.CDLL(None)
    if not all(hasattr(runtime, name) for name in _ENTRY_POINTS):
        return []
    return [ctypes.cast(runtime[name], ctypes.c_void_p).value or 0 for name in _ENTRY_POINTS]


def release_thread() -> None:
    """Let this thread run on all of OpenMP's places, if it is bound to one. OpenMP's own threads stay bound."""
    if not any(map(os.environ.get, _BINDING_VARIABLES)):
        return
    places = _places()
    if os.sched_getaffinity(0) in places:
        os.sched_setaffinity(0, set().union(*places))


def _places() -> list[set[int]]:
    """Return the sets of CPUs that OpenMP binds threads to. It made them from the mask that the process began with."""
    runtime = ctypes.CDLL(None)
    if not hasattr(runtime, "omp_get_num_places"):
        return []
    places = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places
