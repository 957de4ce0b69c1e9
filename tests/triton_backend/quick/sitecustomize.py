"""Makes Triton's interpreter many times as fast, in every process that has this folder on its path.

Nearly all of its time goes to the front end, which works out the same casts and broadcasts at each visit to a line.
They depend only on types and constants. So the first call with given ones goes through the real front end, while
the steps that it asks of the interpreter are recorded, and later calls repeat those steps on their own values.

It also patches triton.language once, and not at each call of a device function, and leaves out overflow checks that
only debug mode reads. None of this changes a result.
"""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter

semantic, builder, Handle = interpreter.interpreter_semantic, interpreter.interpreter_builder, interpreter.TensorHandle
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


class Recording:
    """Stands between the front end and the interpreter. Values have slots: the arguments first, then each result."""

    def __init__(self, handles):
        self.values, self.steps, self.known, self.whole = list(handles), [], set(), True

    def __getattr__(self, name):
        member = getattr(builder, name)
        return functools.partial(self.call, name, member) if callable(member) else member

    def call(self, name, method, *arguments):
        result = method(*arguments)
        slots = [(at, self.slot(each)) for at, each in enumerate(arguments) if isinstance(each, Handle)]
        self.whole &= not any(isinstance(each, interpreter.TensorDescHandle) for each in arguments)
        if name.startswith("create_") or isinstance(result, Handle):
            if name.startswith("get_") or (slots and all(slot in self.known for _, slot in slots)):
                self.known.add(len(self.values))
            else:
                self.steps.append(
                    (method, [None if isinstance(e, Handle) else e for e in arguments], slots, len(self.values))
                )
            self.values.append(result)
        return result

    def slot(self, handle):
        found = [at for at, each in enumerate(self.values) if each is handle]
        self.whole &= bool(found)
        return found[-1] if found else 0

    def replay_for(self, result, count):
        """A function from `count` handles to a result like this one, or None if something was not recorded."""
        last = self.slot(result.handle) if type(result) is tl.tensor else None
        if last is None or not self.whole:
            return None
        rest = [each if at in self.known else None for at, each in enumerate(self.values)][count:]
        steps, fields = self.steps, vars(result) | {"handle": None}

        def replay(values):
            values += rest
            for method, arguments, slots, own in steps:
                for at, slot in slots:
                    arguments[at] = values[slot]
                values[own] = method(*arguments)
            tensor = object.__new__(tl.tensor)
            tensor.__dict__.update(fields, handle=values[last])
            return tensor

        return replay


def described(value, handles):
    """All that the front end can know about an argument."""
    kind = type(value)
    if kind is tl.tensor:
        handles.append(value.handle)
        if "text" not in vars(value.type):
            value.type.text = str(value.type)
        return value.type.text
    if kind is tl.constexpr:
        return kind, described(value.value, handles)
    if kind in (tuple, list, tl.tuple):
        return tuple([described(each, handles) for each in value])
    return kind, value if kind is int else repr(value)


def patch_builtin(owner, name, member, _, scope):
    replays = {}

    def builtin(*arguments, **keywords):
        if keywords.pop("_semantic", None) or semantic.builder is not builder:
            return member(*arguments, **keywords, _semantic=semantic)
        handles = []
        key = (*[described(each, handles) for each in (*arguments, *keywords.values())], *keywords)
        if replay := replays.get(key):
            return replay(handles)
        # One value in two places would leave it open which of them a step has read.
        if key in replays or len({*map(id, handles)}) < len(handles):
            return member(*arguments, **keywords, _semantic=semantic)
        semantic.builder = recording = Recording(handles)
        try:
            result = member(*arguments, **keywords, _semantic=semantic)
        finally:
            semantic.builder = builder
        replays[key] = recording.replay_for(result, len(handles))
        return result

    scope.set_attr(owner, name, builtin)


patch_language, patched = interpreter._patch_lang, set()


def patch_once(function):
    if function.__module__ not in patched:
        patched.add(function.__module__)
        patch_language(function)
    return interpreter._LangPatchScope()


interpreter._patch_lang, interpreter._patch_attr = patch_once, patch_builtin
numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}


def known_numpy_dtype(dtype):
    name = dtype.scalar.name
    if name not in numpy_dtypes:
        numpy_dtypes[name] = numpy_dtype(dtype)
    return numpy_dtypes[name]


interpreter._get_np_dtype = known_numpy_dtype
