"""Prints the GPUs as CUDA numbers them. Run as a child process, because asking starts CUDA."""

import ctypes
import json
import sys

_NO_DEVICE = 100
_MAJOR, _MINOR, _SHARED_MEMORY_OPT_IN = 75, 76, 97


def main() -> None:
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    def number(function: str, *args: object, kind: type[ctypes.c_int | ctypes.c_size_t] = ctypes.c_int) -> int:
        result = kind()
        if status := getattr(cuda, function)(ctypes.byref(result), *args):
            sys.exit(f"{function} returned {status}")
        return result.value

    gpus = []
    for index in range(0 if cuda.cuInit(0) == _NO_DEVICE else number("cuDeviceGetCount")):
        device = number("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor, shared = (
            number("cuDeviceGetAttribute", attribute, device) for attribute in (_MAJOR, _MINOR, _SHARED_MEMORY_OPT_IN)
        )
        gpus.append(
            {
                "name": name.value.decode(),
                "sm": 10 * major + minor,
                "memory_bytes": number("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t),
                "shared_memory_bytes": shared,
            }
        )
    print(json.dumps(gpus))


if __name__ == "__main__":
    main()
