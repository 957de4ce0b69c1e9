"""`enable` on tiny random Diffusers models, against what they give on their own."""

import copy
import functools

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import Attention, AttnProcessor, AttnProcessor2_0
from transformers import CLIPTextConfig, CLIPTextModel

import attn_registry as ar
from accuracy import Baseline, gradients, loss_of
from imaginary import backend, registry
from tiny import TEXT, without_masks

HEADS = {"attention_head_dim": 8, "num_attention_heads": 2}
TIME = torch.tensor([3.0, 5.0])


def flux():
    model = diffusers.FluxTransformer2DModel(
        **HEADS,
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    inputs = {"hidden_states": torch.randn(2, 16, 4), "encoder_hidden_states": torch.randn(2, 6, 8), "timestep": TIME}
    return model, inputs | {
        "pooled_projections": torch.randn(2, 8),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.rand(6, 3),
    }


def wan():
    model = diffusers.WanTransformer3DModel(
        attention_head_dim=12,
        num_attention_heads=2,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        freq_dim=8,
        ffn_dim=8,
        num_layers=1,
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 2, 8, 8),
        "encoder_hidden_states": torch.randn(2, 6, 8),
        "timestep": TIME,
    }


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS, in_channels=4, out_channels=1, num_layers=2, joint_attention_dim=8, axes_dims_rope=(2, 2, 4)
    )
    inputs = {"hidden_states": torch.randn(2, 25, 4), "encoder_hidden_states": torch.randn(2, 6, 8), "timestep": TIME}
    return model, inputs | {
        "encoder_hidden_states_mask": torch.arange(6) < torch.tensor([[6], [2]]),
        "img_shapes": [(1, 5, 5)] * 2,
    }


def unet():
    model = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=32,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    inputs = {"sample": torch.randn(2, 4, 8, 8), "timestep": TIME, "encoder_hidden_states": torch.randn(2, 6, 32)}
    return model, inputs | {"encoder_attention_mask": torch.arange(6) < torch.tensor([[6], [2]])}


def sd3():
    model = diffusers.SD3Transformer2DModel(
        **HEADS,
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=8,
        caption_projection_dim=16,
        pooled_projection_dim=8,
    )
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 6, 8), "timestep": TIME}
    return model, inputs | {"pooled_projections": torch.randn(2, 8)}


def vae():
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4), {"sample": torch.randn(2, 3, 8, 8)}


def wan_vae():
    model = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=2, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False]
    )
    return model, {"sample": torch.randn(1, 3, 1, 8, 8)}


def pipeline():
    text_encoder = CLIPTextModel(CLIPTextConfig(**TEXT)).eval()
    parts = {"vae": vae()[0], "unet": unet()[0], "text_encoder": text_encoder, "tokenizer": None}
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    made = diffusers.StableDiffusionPipeline(
        **parts, scheduler=scheduler, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )
    made.set_progress_bar_config(disable=True)
    return made


@torch.no_grad()
def picture(pipe):
    text = pipe.text_encoder(torch.tensor([[1, 5, 6, 2]]))[0]
    options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt", "height": 8, "width": 8}
    return pipe(
        prompt_embeds=text, latents=torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)), **options
    ).images


@pytest.mark.slow
@pytest.mark.parametrize("build", [flux, wan, qwen_image, unet, sd3, vae, wan_vae])
def test_outputs_and_gradients_are_unchanged_and_every_layer_comes_to_us(build):
    def result(own):
        out = own(**inputs)[0]
        return out, gradients(loss_of(out), own)

    model, inputs = build()
    native, before = Baseline(model, result), [sorted(vars(each)) for each in model.modules()]
    with ar.enable(model), torch.profiler.profile() as profile:
        native.check(model)
        native.check(copy.deepcopy(model))
    # Our CPU path calls the kernel itself, so the public function would be a layer that went past us.
    assert "aten::scaled_dot_product_attention" not in {each.key for each in profile.key_averages()}
    assert [sorted(vars(each)) for each in model.modules()] == before


@pytest.mark.parametrize(("owner", "name"), [(Attention, "forward"), (AttnProcessor2_0, "__call__")])
@torch.no_grad()
def test_a_patch_of_diffusers_code_is_not_skipped(owner, name, monkeypatch):
    model, inputs = unet()
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: 2 * original(*a, **k)))
    native = Baseline(model, lambda own: own(**inputs)[0])
    with ar.enable(model):
        native.check(model)


@torch.no_grad()
def test_padding_in_mid_row_reaches_a_backend_without_masks():
    model, inputs = qwen_image()
    native = Baseline(model, lambda own: own(**inputs)[0])
    with ar.enable(model, registry=without_masks()) as handle:
        native.check(model)
    assert "varlen" in [each.spec.form for each in handle.selections]


@torch.no_grad()
def test_the_models_setting_beats_the_dispatchers_and_leaves_other_models_alone():
    (model, inputs), (other, _) = wan(), wan()
    expected = other(**inputs)[0]
    handle = ar.enable(model, components={"transformer.cross": "seven"}, registry=registry(backend("seven", rank=None)))
    assert [(each.role, each.backend) for each in handle.selections] == [("self", "torch_sdpa"), ("cross", "seven")]
    with diffusers.attention_backend("flex"):
        model(**inputs)
    assert torch.equal(other(**inputs)[0], expected)


def test_a_pipelines_parts_are_components():
    pipe = pipeline()
    parts = torch.nn.ModuleDict({name: getattr(pipe, name) for name in ("vae", "unet", "text_encoder")})
    native = Baseline(
        parts, lambda own: picture(type(pipe)(**pipe.components | dict(own), requires_safety_checker=False))
    )
    with ar.enable(pipe) as handle:
        native.check_result(picture(pipe))
    found = {(each.component, each.role) for each in handle.selections}
    assert found == {("unet", "self"), ("unet", "cross"), ("vae", "self"), ("text_encoder", "self")}
    with pytest.raises(ar.AttentionError, match="Did you mean 'text_encoder'"):
        ar.enable(pipe, components={"text_encodr": "torch_sdpa"})


@pytest.mark.parametrize(
    ("fields", "served"),
    [
        ({}, {"unet.self", "unet.cross", "vae.self", "text_encoder.self"}),
        ({"can": {"features": ()}}, {"unet.self", "unet.cross", "vae.self"}),
        ({"approximate": True}, {"unet.self", "unet.cross"}),
        ({"sparse": True}, {"unet.self"}),
    ],
)
def test_a_global_request_gives_way_outside_the_denoiser(fields, served):
    handle = ar.enable(pipeline(), "seven", registry=registry(backend("seven", rank=None, **fields)))
    assert {f"{each.component}.{each.role}" for each in handle.selections if each.backend == "seven"} == served


def test_it_is_strict_for_the_denoiser_and_a_failure_changes_nothing():
    pipe = pipeline()
    with pytest.raises(ar.NoBackendError, match="for component 'unet'"):
        ar.enable(pipe, "fa")
    assert pipe.text_encoder.config._attn_implementation == "sdpa"


def test_attention_that_would_go_past_us_is_never_silent():
    pipe = pipeline()
    pipe.vae.set_attn_processor(AttnProcessor())
    with pytest.raises(ar.AttentionError, match="AttnProcessor does not call"):
        ar.enable(pipe.vae)
    with pytest.warns(ar.AttentionWarning, match="vae: AttnProcessor"):
        handle = ar.enable(pipe)
    assert "Not reached: vae" in str(handle)
    pipe.unet.set_attn_processor(AttnProcessor())
    with pytest.raises(ar.AttentionError, match="did not call"):
        picture(pipe)

    model, _ = flux()
    model.transformer_blocks[0].attn.processor._parallel_config = object()
    with pytest.raises(ar.AttentionError, match="context parallelism"):
        ar.enable(model)


@pytest.mark.slow
@pytest.mark.parametrize("build", [flux, unet])
@torch.no_grad()
def test_an_enabled_model_compiles_as_one_graph_that_follows_its_handle(build):
    model, inputs = build()
    torch._dynamo.reset()
    compiled, made = (
        torch.compile(model, backend="eager", fullgraph=True),
        registry(backend("seven", {"features": ["mask"]})),
    )
    for name in ("torch_sdpa", "seven"):
        with ar.enable(model, name, registry=made):
            assert torch.equal(compiled(**inputs)[0], model(**inputs)[0])
