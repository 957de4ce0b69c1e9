"""Each call goes through FlashAttention-4's real checks on fake CUDA tensors, and then gets numbers on the CPU."""

import importlib
import inspect
import os
import warnings

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from arithmetic import flash, flash_gradients

#: Set it to compile the real kernel for each call too.
compiling = False
compiled = []
#: The keys of all kernels that upstream would have compiled.
wanted = set()
#: Unset it to leave the results as they were allocated, for calls too large to compute.
computing = True


def install(sm, package="flash_attn"):
    os.environ |= {"FLASH_ATTENTION_ARCH": f"sm_{sm}", "FLASH_ATTENTION_NUM_SMS": "132"}
    os.environ["CUTE_DSL_ARCH"] = f"sm_{sm}{'a' if sm >= 90 else ''}"
    warnings.simplefilter("ignore")
    import cutlass.cute
    import cutlass.utils

    interface = importlib.import_module(f"{package}.cute.interface")

    def compile_if_asked(*arguments, real=cutlass.cute.compile, **options):
        # Only the forward pass reports its key. The others are asked for once, and then found in their caches.
        wanted.add(object())
        if compiling:
            compiled.append(real(*arguments, **options))
        return compiled[-1] if compiling else lambda *_, **__: None

    cutlass.cute.compile, torch.cuda.current_device = compile_if_asked, lambda: 0
    cutlass.utils.HardwareInfo.__init__ = lambda *_, **__: None
    cutlass.utils.HardwareInfo.get_device_multiprocessor_count = lambda _: 132
    interface._flash_attn_fwd = checked(interface, interface._flash_attn_fwd, forward)
    interface._flash_attn_bwd = checked(interface, interface._flash_attn_bwd, backward)


def checked(interface, real, numbers):
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def on_a_card(value):
        if hasattr(value, "_fields"):
            return type(value)(*map(on_a_card, value))
        if not isinstance(value, torch.Tensor):
            return value
        # A CPU build of torch cannot copy a fake CUDA tensor, which upstream does to a transposed gradient.
        strides = value.stride() if value.stride(-1) == 1 else value.contiguous().stride()
        shadow = torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")
        return FakeTensor(mode, shadow, torch.device("cuda", 0), requires_grad=value.requires_grad)

    def call(*values, **keywords):
        arguments = inspect.signature(real).bind(*values, **keywords)
        arguments.apply_defaults()
        fakes = {name: on_a_card(value) for name, value in arguments.arguments.items()}
        # Its deterministic backward pass allocates in a way that a CPU build of torch cannot fake.
        fakes |= {"deterministic": False} if "deterministic" in fakes and int(os.environ["FAKE_SM"]) < 120 else {}
        interface._compile_misses.set(None if compiling else wanted)
        with mode:
            shapes = real(**fakes)
        if not computing:
            return tuple(None if each is None else torch.empty(each.shape, dtype=each.dtype) for each in shapes)
        results = numbers(arguments.arguments)
        # Upstream decides which results there are, and their shapes and dtypes.
        return tuple(
            None if shape is None else torch.empty(shape.shape, dtype=shape.dtype).copy_(result.view(shape.shape))
            for shape, result in zip(shapes, [*results, *[None] * len(shapes)], strict=False)
        )

    call.__dict__ = real.__dict__
    return call


def forward(arguments):
    if scales := arguments.get("scales"):
        arguments = arguments | {"k_descale": scales.k, "v_descale": scales.v}
    return flash(arguments, arguments["learnable_sink"])


def backward(arguments):
    return flash_gradients(arguments, arguments["dout"], arguments["dlse"], arguments["learnable_sink"])
