"""A program that prints, for each process that uses a GPU, its devices and the memory that it holds there."""

import ctypes
import json

NOT_INSTALLED = 3
_NOT_AVAILABLE = 2**64 - 1


def main() -> int:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return NOT_INSTALLED
    from cuda.bindings import nvml

    nvml.init_v2()
    by_pid: dict[int, list[dict[str, object]]] = {}
    for index in range(nvml.device_get_count_v2()):
        try:
            handle = nvml.device_get_handle_by_index_v2(index)
            device = {"index": index, "name": nvml.device_get_name(handle), "uuid": nvml.device_get_uuid(handle)}
            users = nvml.device_get_compute_running_processes_v3(handle)
        except nvml.NvmlError:
            continue  # one card that has fallen off the bus does not hide the others
        for user in (users[position] for position in range(len(users))):
            used = None if user.used_gpu_memory == _NOT_AVAILABLE else user.used_gpu_memory
            by_pid.setdefault(user.pid, []).append(device | {"used_bytes": used})
    print(json.dumps(by_pid))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
