"""Stands in for sgl-fa3, whose wheel was not to be had. Its functions take the arguments that SGLang passes them."""

import ast
import importlib.util
import sys
import types
from pathlib import Path

import fake_fa3

sinks_given = []


def install(sm):
    module = sys.modules["sgl_fa3"] = types.ModuleType("sgl_fa3")
    caller = ast.parse(Path(importlib.util.find_spec("caller").origin).read_text())
    for function in caller.body:
        if isinstance(function, ast.FunctionDef) and function.name.startswith("flash_attn_"):
            for parameter in function.args.args:
                parameter.annotation = None
            scope = {"kernel": kernel}
            exec(f"def {function.name}({ast.unparse(function.args)}): return kernel(**locals())", scope)
            setattr(module, function.name, scope[function.name])


def kernel(window_size, sinks, return_softmax_lse, **arguments):
    arguments |= dict(zip(("window_size_left", "window_size_right"), window_size, strict=True))
    if "k_cache" in arguments:
        arguments |= {"k": arguments["k_cache"], "v": arguments["v_cache"], "seqused_k": arguments["cache_seqlens"]}
    else:
        assert arguments["page_table"] is None, "older builds drop the table of a varlen call"
    sinks_given.append(sinks)
    result = fake_fa3.forward_of_fork(arguments, sinks)
    return result if return_softmax_lse else result[0]
