"""Compiles the kernels. They use neither torch's headers nor Python's, so one wheel serves every version of both."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "attn_cpu_simd._kernels",
    sources=sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/*.h")),
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-fvisibility=hidden"],
    py_limited_api=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
