"""Allocates and launches for ever on a simulated driver. Arguments: the driver, and bytes to leak a step."""

import ctypes
import sys
import time

driver, leak = ctypes.CDLL(sys.argv[1]), ctypes.c_size_t(int(sys.argv[2]))
kernel, address = ctypes.create_string_buffer(b"F_Z4axpyIfEvPT_i"), ctypes.c_uint64()
print("ready", flush=True)
while True:
    driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(1 << 30))
    driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    driver.cuMemFree_v2(address)
    if leak.value:
        driver.cuMemAlloc_v2(ctypes.byref(address), leak)
    time.sleep(0.01)
