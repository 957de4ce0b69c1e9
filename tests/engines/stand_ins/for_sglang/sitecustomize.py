"""Stands in for sgl_kernel, SGLang's compiled package, in each of its processes. Its CPU build is not on PyPI.

SGLang imports the package even where it calls none of it. Every name can be imported from here. The few that
speculative decoding calls are in cpu_kernels.py, and the rest raise.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class Missing(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{self.__name__}.{name}")

    def __call__(self, *arguments, **options):
        import cpu_kernels

        return getattr(cpu_kernels, self.__name__.rpartition(".")[2])(*arguments, **options)


class Finder:
    def find_spec(self, name, path=None, target=None):
        # SGLang takes other branches if importlib.util.find_spec says that the package is there.
        asked_whether_installed = sys._getframe(2).f_code.co_name == "find_spec"
        if name.partition(".")[0] == "sgl_kernel" and not asked_whether_installed:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Missing(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Finder())
