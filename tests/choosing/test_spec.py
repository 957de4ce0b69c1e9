import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import torch

import attn_registry as ar
from imaginary import spec


def test_spellings_of_one_layer_are_equal():
    one = spec(dtype=torch.bfloat16, num_kv_heads=4, head_size_v=128, causal=False, window=[None, None], needs=[])
    assert {one} == {spec(dtype=" BF16", form="Dense", num_heads=np.int64(4))}
    assert spec(window=(10**30, 0)) == spec(window=(None, 0))
    assert spec(needs=("lse", "Mask")) == spec(needs={"mask", "lse"})
    assert spec(form="decode", kv_dtype="bf16") == spec(form="decode")
    assert spec(form="decode", kv_dtype=torch.float8_e4m3fn).kv_dtype == "fp8_e4m3"


def test_causal_defaults_to_true_on_the_paged_forms_alone():
    assert [spec(form=form).causal for form in ("dense", "varlen", "prefill", "decode")] == [False, False, True, True]


def test_is_frozen_and_survives_json_pickle_and_repr():
    one = spec(form="prefill", window=(3, None), needs="sinks", softcap=30, kv_dtype="fp8_e5m2", causal=False)
    assert ar.Spec(**json.loads(json.dumps(one.to_dict()))) == pickle.loads(pickle.dumps(one)) == one
    assert eval(repr(one), {"Spec": ar.Spec}) == one
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.causal = True


def test_replace_carries_defaults_along_and_keeps_what_was_set():
    assert spec().replace(num_heads=8, head_size=64) == spec(num_heads=8, head_size=64)
    assert spec(num_kv_heads=2).replace(num_heads=8).num_kv_heads == 2
    assert dataclasses.replace(spec(form="decode"), dtype="float16") == spec(form="decode", dtype="float16")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"window": 256}, r"write window=\(255, 0\)"),
        ({"window": (-1, 0)}, "None .unbounded."),
        ({"window": (1, 2, 3)}, "pair"),
        ({"num_heads": 0}, "num_heads must be a whole number of at least 1"),
        ({"head_size": 64.0}, "head_size"),
        ({"head_size": True}, "head_size"),
        ({"num_kv_heads": 3}, r"num_heads \(4\) must be a multiple of num_kv_heads \(3\)"),
        ({"dtype": torch.int8}, "Invalid dtype torch.int8. Choose from: float16"),
        ({"form": "decoding"}, "Did you mean 'decode'"),
        ({"needs": ["sink"]}, "Did you mean 'sinks'"),
        ({"softcap": 0}, "For no cap, pass None"),
        ({"scale": math.nan}, "scale must be a finite"),
        ({"dropout": 1}, "below 1"),
        ({"causal": "false"}, "causal must be"),
        ({"page_size": 16}, "dense form has none"),
        ({"form": "decode", "kv_dtype": "float16"}, "Choose from: bfloat16, fp8_e4m3, fp8_e5m2"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ar.AttentionError, match=message):
        spec(**fields)
