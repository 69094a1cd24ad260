"""Launches a kernel through Triton's real compiler and launcher, into a `libcuda` that only writes down what it gets.

python recorded_launches.py FOLDER [VERSION]

Prints, for each call, what the driver got from Triton's own launch and from ours. No kernel runs. With a VERSION,
Triton claims to be that release.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl

STREAM = 0x5157
DRIVER = """
#include <string.h>
#include "cuda.h"

unsigned long long seen[16];
int sizes[8];

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
  unsigned long long launch[16] = {(size_t)function, (size_t)c->hStream, c->gridDimX, c->gridDimY, c->gridDimZ,
                                   c->blockDimX, c->sharedMemBytes, c->numAttrs};
  for (int i = 0; i < 8 && sizes[i]; i++) memcpy(launch + 8 + i, parameters[i], sizes[i]);
  memcpy(seen, launch, sizeof seen);
  return 0;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  static size_t loaded;
  *function = (CUfunction)++loaded;
  return 0;
}
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute which, CUdeviceptr address) {
  *(CUdeviceptr *)data = address;
  return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { *value = 49152; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) { *value = 1024; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = (CUmodule)1; return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
"""


class Pointer:
    """All that a launch reads of a tensor."""

    def __init__(self, address, dtype=torch.float32):
        self.address, self.dtype = address, dtype

    def data_ptr(self):
        return self.address

    def get_device(self):
        return 0


class Call(NamedTuple):
    x: Pointer = Pointer(0x7F0000001000)
    bias: Pointer | None = Pointer(0x7F0000002000)
    count: int = 100
    stride: int = 64
    scale: float = 0.5
    block: int = 128
    warps: int = 4

    def sizes(self):
        """Of the parameters that are not compiled in. Two pointers to scratch memory come last."""
        stride = [] if self.stride == 1 else [4 if -(2**31) <= self.stride < 2**31 else 8]
        return [8, *([] if self.bias is None else [8]), 8, *stride, 4, 8, 8]


# Each either needs another compiled kernel than those before it, or must share one.
CALLS = [
    Call(),
    *(Call(count=count) for count in (1, 16, 2**33)),
    *(Call(stride=stride) for stride in (0, 1, 2, 8, 17, 2**20, -16, -1, 2**31 - 16, 2**31, 2**31 + 1)),
    *(Call(x=Pointer(0x7F0000001000 + offset)) for offset in (4, 8, 16, 32, 128)),
    Call(bias=Pointer(0x7F0000002004)),
    Call(bias=Pointer(0x7F0000002000, torch.bfloat16)),
    Call(bias=None),
    Call(scale=1.0),
    Call(block=256),
    Call(warps=2),
]


def scaled(x_ptr, bias_ptr, count: tl.int64, stride: int, scale: tl.float32, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = x_ptr + tl.program_id(0) * stride
    values = tl.load(row + columns, columns < count) * scale
    if bias_ptr is not None:
        values += tl.load(bias_ptr + columns)
    tl.store(row, tl.sum(values))


def install_driver(folder):
    library, headers = folder / "libcuda.so.1", Path(triton.__file__).parent / "backends/nvidia/include"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", f"-I{headers}", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder / "cache"))
    # Triton's launcher names functions that no launch here calls.
    sys.setdlopenflags(os.RTLD_LAZY)
    driver = ctypes.CDLL(str(library))
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch._C._cuda_getCurrentRawStream = lambda device: STREAM
    from triton.backends.nvidia.driver import CudaDriver

    triton.runtime.driver.set_active(CudaDriver())
    return (ctypes.c_int * 8).in_dll(driver, "sizes"), (ctypes.c_ulonglong * 16).in_dll(driver, "seen")


def main(folder, version=triton.__version__):
    sizes, seen = install_driver(Path(folder))
    triton.__version__ = version
    from popcorn.backends.popcorn.launch import Kernel

    kernel, bindings = Kernel(scaled), []
    kernel.jit.add_pre_run_hook(lambda *args, **kwargs: bindings.append(args))

    def received(launch, *args, **kwargs):
        seen[:] = [0] * 16
        launch(*args, **kwargs)
        return list(seen)

    for call in CALLS:
        *arguments, warps = call
        sizes[:] = (call.sizes() + [0] * 8)[:8]
        own = received(kernel.jit[(7,)], *arguments, num_warps=warps)
        first = received(kernel.launch, 7, warps, *arguments)
        bindings.clear()
        again = received(kernel.launch, 7, warps, *arguments)
        print(json.dumps({"call": str(call), "own": own, "first": first, "again": again, "lean": not bindings}))


if __name__ == "__main__":
    main(*sys.argv[1:])
