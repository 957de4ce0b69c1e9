import copy
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_registry as ar
import imaginary

FLEET = imaginary.fleet()


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" FA3 ", "fa"),
        ("FLASH_ATTN", "fa"),
        ("cudnn-sdpa", "torch_cudnn_sdpa"),
        ("triton_attn", "triton"),
        ("torch_native", "torch_sdpa"),
        ("TORCH_SDPA\r\n", "torch_sdpa"),
    ],
)
def test_spellings(typed, name):
    assert ar.normalize_backend_name(typed, registry=FLEET) == name


def test_an_unknown_name_shows_itself_the_options_and_the_nearest():
    with pytest.raises(ar.UnknownBackendError) as error:
        ar.normalize_backend_name(" Flash-Infr", registry=FLEET)
    assert str(error.value) == (
        "Invalid attention backend ' Flash-Infr'. Available options are: fa, flashinfer, torch_cudnn_sdpa, "
        "torch_sdpa, triton, trtllm_mha. Did you mean 'flashinfer'?"
    )
    assert isinstance(error.value, ValueError)


@pytest.mark.parametrize(("name", "engine"), [("aiter", "SGLang"), ("sage_attn", "Diffusion"), ("CPU_ATTN", "vLLM")])
def test_another_engines_name_says_so_until_a_plugin_claims_it(name, engine):
    with pytest.raises(ar.UnknownBackendError, match=f"Invalid attention backend '{name}'.*exists in .*{engine}"):
        ar.normalize_backend_name(name, registry=FLEET)
    assert ar.normalize_backend_name(name, registry=imaginary.registry(imaginary.backend(name))) == name.lower()


@pytest.mark.parametrize("value", [None, 3, b"fa", ["fa"]])
def test_a_name_must_be_a_string(value):
    with pytest.raises(ar.AttentionError, match="must be a string"):
        ar.normalize_backend_name(value)


@pytest.mark.parametrize(
    "given",
    [
        "vae=fa3,transformer.cross=triton/auto",
        " vae = torch_sdpa,, transformer.CROSS= Triton / AUTO ,vae=FA3,",
        '{"vae": "fa3", "transformer.cross": ["triton", "auto"]}',
        {"vae": "fa3", " transformer.cross": "TRITON_ATTN/auto"},
    ],
)
def test_component_maps(given):
    assert ar.parse_component_map(given, registry=FLEET) == {"vae": "fa3", "transformer.cross": "triton/auto"}


def test_component_keys_keep_their_case_and_nothing_is_an_empty_map():
    assert ar.parse_component_map("Text-Encoder=sdpa") == {"Text_Encoder": "torch_sdpa"}
    assert ar.parse_component_map(None) == ar.parse_component_map("") == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("vae", "must use component=backend entries"),
        ('["vae"]', "must use component=backend entries"),
        ('{"vae": fa}', "not valid JSON"),
        (7, "must be a dict or a comma-separated"),
        (" =fa", "must not be empty"),
        ("vae.both=fa", "Invalid attention role"),
        ("vae=", "Invalid attention backend '' for component 'vae'"),
        ({"vae": None}, "must be a string"),
        ({1: "fa"}, "must be a string"),
        ("vae=auto/fa", "must end the chain"),
    ],
)
def test_bad_component_maps(given, message):
    with pytest.raises(ar.AttentionError, match=message):
        ar.parse_component_map(given, registry=FLEET)


@given(st.lists(st.sampled_from([*'=,./{}":[] -', "fa", "FA3", "auto", "vae", "cross"]), max_size=12).map("".join))
def test_any_text_parses_to_a_fixed_point_or_gets_our_error(text):
    try:
        parsed = ar.parse_component_map(text, registry=FLEET)
    except ar.AttentionError:
        return
    assert ar.parse_component_map(parsed, registry=FLEET) == parsed


def test_the_enum_outlives_every_cache():
    made = imaginary.registry()
    before = made.enum
    for key in range(5000):
        made._catalog().memo.put((key,), key)
    made._forget_choices()
    assert made.enum is before


def test_the_enum_follows_the_registry_and_compares_by_value():
    before = ar.AttentionBackendEnum
    assert before is ar.AttentionBackendEnum
    assert before.TORCH_SDPA == "torch_sdpa" == before("torch-native")

    ar.register_backend(imaginary.backend("newcomer"))
    try:
        assert ar.AttentionBackendEnum.TORCH_SDPA == before.TORCH_SDPA == copy.deepcopy(before.TORCH_SDPA)
        assert pickle.loads(pickle.dumps(before.TORCH_SDPA)) is ar.AttentionBackendEnum.TORCH_SDPA
        stored = pickle.dumps(ar.AttentionBackendEnum.NEWCOMER)
    finally:
        ar.unregister_backend("newcomer")
    assert "NEWCOMER" not in ar.AttentionBackendEnum.__members__
    assert pickle.loads(stored) == "newcomer"
