"""`enable` on modules of plain torch: what it finds, and what it leaves alone."""

import copy
import functools
import inspect
import pickle
import threading
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import scaled_dot_product_attention as renamed
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import attn_registry as ar
from accuracy import Baseline, gradients, loss_of
from imaginary import backend, registry
from plain import GPT
from tiny import MASKS, TOKENS, VISION, inputs_for, tiny

X = torch.randn(1, 2, 4, 8)


def sevens(**can):
    return registry(backend("seven", can, rank=None))


def with_gradients(*arguments, **options):
    def run(own):
        out = own(*arguments, **options)
        return out, gradients(loss_of(out), own)

    return run


def test_a_gpt_gives_the_same_outputs_and_gradients_and_disable_restores_it():
    model = GPT()
    own, before = Baseline(model, with_gradients(TOKENS)), [sorted(vars(each)) for each in model.modules()]
    with ar.enable(model) as handle, handle.record():
        own.check(model)
    assert [(each.selection.component, each.selection.spec.causal, each.calls) for each in handle.usage] == [
        ("blocks", True, 2)
    ]
    assert [sorted(vars(each)) for each in model.modules()] == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "eva02_tiny_patch14_224"])
def test_a_timm_model_gives_the_same_outputs_and_gradients(name):
    timm = pytest.importorskip("timm", reason="it needs a torchvision that was built for this torch")
    model = timm.create_model(name, **{"depths": (2, 2, 2, 2)} if "swin" in name else {"depth": 2}).eval()
    layers = [each for each in model.modules() if hasattr(each, "fused_attn")]
    for layer in layers:
        layer.fused_attn = True
    own = Baseline(model, with_gradients(torch.randn(1, 3, 224, 224)))
    with ar.enable(model) as handle, handle.record():
        own.check(model)
    assert (sum(each.calls for each in handle.usage), handle.unreached) == (len(layers), [])


def helper(x):
    return F.scaled_dot_product_attention(x, x, x)


class Kernels:
    def run(self, x):
        return self.fused(x)

    def fused(self, x):
        return helper(x)


TABLE, NAMESPACE = {"torch": helper}, types.ModuleType("ops")
NAMESPACE.attend = helper


def imports_it(self, x):
    from torch.nn.functional import scaled_dot_product_attention as attend

    return attend(x, x, x)


class Base(nn.Module):
    def forward(self, x):
        return helper(x)


class Derived(Base):
    def forward(self, x):
        return super().forward(x)


def module_with(forward, held=None, **methods):
    module = type("Layer", (nn.Module,), {"forward": forward, **methods})()
    module.held = held
    return module


WAYS = {
    "an alias": lambda: module_with(lambda self, x: renamed(x, x, x)),
    "keywords": lambda: module_with(lambda self, x: F.scaled_dot_product_attention(query=x, key=x, value=x)),
    "our drop-in": lambda: module_with(lambda self, x: self.held(x, x, x), ar.scaled_dot_product_attention),
    "a helper": lambda: module_with(lambda self, x: helper(x)),
    "another module's helper": lambda: module_with(lambda self, x: NAMESPACE.attend(x)),
    "a table": lambda: module_with(lambda self, x: TABLE["torch"](x)),
    "an import": lambda: module_with(imports_it),
    "a held function": lambda: module_with(lambda self, x: self.held(x, x, x), functools.partial(renamed, scale=1.0)),
    "a held object": lambda: module_with(lambda self, x: self.held.run(x), Kernels()),
    "a method": lambda: module_with(lambda self, x: self.attend(x), attend=lambda self, x: helper(x)),
    "a static method": lambda: module_with(lambda self, x: self.attend(x), attend=staticmethod(helper)),
    "a decorator": lambda: module_with(torch.no_grad()(lambda self, x: helper(x))),
    "a base class": Derived,
    "a traced graph": lambda: torch.fx.symbolic_trace(Base()),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_sdpa_is_found(way):
    model = nn.Sequential(nn.Identity(), WAYS[way]())
    with ar.enable(model, "seven", registry=sevens()) as handle:
        assert model(X).eq(7).all()
    assert [each.component for each in handle.selections] == ["1"]
    assert not model(X).eq(7).any()


def test_other_models_and_threads_are_untouched():
    elsewhere = []

    def forward(self, x):
        thread = threading.Thread(target=lambda: elsewhere.append(helper(x)))
        thread.start()
        thread.join()
        return helper(x)

    model = module_with(forward)
    other, expected = copy.deepcopy(model), helper(X)
    ar.enable(model, "seven", registry=sevens())
    assert model(X).eq(7).all()
    torch.testing.assert_close([elsewhere[0], other(X), helper(X)], [expected] * 3)


def test_an_error_leaves_no_mode_behind():
    ar.enable(model := Base(), "seven", registry=sevens())
    with pytest.raises(RuntimeError, match="query must be"):
        model(X[0, 0, 0])
    assert not helper(X).eq(7).any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_is_enabled_and_has_its_own_weights(duplicate):
    model = nn.Sequential(GPT(), nn.Linear(65, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)).eval()
    keys, signature = list(model.state_dict()), inspect.signature(model[0].blocks[0].attn.forward)
    handle = ar.enable(model, "torch_sdpa")
    expected, twin = model(TOKENS), duplicate(model)
    assert list(model.state_dict()) == keys
    assert inspect.signature(model[0].blocks[0].attn.forward) == signature
    handle.disable()
    for weight in model.parameters():
        weight.zero_()
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(twin(TOKENS), expected)
    theirs = {"aten::scaled_dot_product_attention", "aten::_transformer_encoder_layer_fwd"}
    assert theirs.isdisjoint(each.key for each in profile.key_averages())


class Checkpointed(nn.Module):
    def __init__(self, what, reentrant):
        super().__init__()
        self.weight, self.what, self.reentrant = nn.Parameter(X.clone()), what, reentrant
        self.inner = Base()

    def attend(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    def forward(self):
        function = {"module": self.inner, "method": self.attend, "function": helper}[self.what]
        if self.reentrant is None:
            return function(self.weight)
        return checkpoint(function, self.weight, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("what", ["module", "method", "function"])
def test_a_checkpoint_runs_the_same_kernel_twice(what, reentrant):
    ar.enable(plain := Checkpointed(what, None))
    with ar.enable(model := Checkpointed(what, reentrant)) as handle, handle.record(), set_checkpoint_early_stop(False):
        for each in (plain, model):
            torch.manual_seed(0)
            each().square().sum().backward()
        assert ["checkpointed as a plain function" in each for each in handle.unreached] == [True] * (
            what == "function"
        )
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)
    assert sum(each.calls for each in handle.usage) == (0 if what == "function" else 2)


@pytest.mark.slow
def test_a_checkpoint_compiles_as_one_graph():
    torch._dynamo.reset()
    plain, model = Checkpointed("module", None), Checkpointed("module", False)
    with ar.enable(model) as handle, handle.record():
        for each in (plain, torch.compile(model, backend="aot_eager", fullgraph=True)):
            each().square().sum().backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)
    assert handle.usage


def test_a_layer_that_takes_its_own_softmax_after_all_is_reported():
    model = GPT()
    handle = ar.enable(model)
    model.blocks[1].attn.flash = False
    model(TOKENS)
    assert handle.unreached == ["CausalSelfAttention: it ran without calling torch's attention"]


def test_a_request_that_cannot_be_met_fails_at_once_unless_autocast_could_meet_it():
    with pytest.raises(ar.NoBackendError, match="for component 'blocks'"):
        ar.enable(GPT(), "fa")
    ar.enable(model := GPT(), "seven", registry=sevens(dtypes="bfloat16"))
    with torch.autocast("cpu"), torch.no_grad():
        assert model(TOKENS).isfinite().all()


def test_a_backends_own_call_of_sdpa_is_not_taken():
    class Public(ar.toolkit.Kernel):
        def run(self, call):
            return renamed(*(each.transpose(1, 2) for each in (call.q, call.k, call.v))).transpose(1, 2), None

    made = registry(backend("seven", rank=None), backend("public", rank=None, build=Public))
    model = module_with(lambda self, x: (helper(x), self.held(x, x, x)))
    model.held = ar.Attention(ar.Spec(num_heads=4, head_size=8, dtype="float32"), "public", registry=made)
    ar.enable(model, "seven", registry=made)
    assert [bool(each.eq(7).all()) for each in model(X)] == [True, False]


@torch.no_grad()
def test_children_are_components_in_a_mixture():
    whole = nn.ModuleDict({"draft": tiny(), "target": tiny("llava"), "head": GPT()})
    components = {"draft": "seven", "vision": "seven", "head": "seven"}
    with ar.enable(torch.compile(whole), components=components, registry=sevens()) as handle:
        whole["draft"](TOKENS), whole["head"](TOKENS), whole["target"](**inputs_for("llava", MASKS["full"]))
        found = {each.component: each.backend for each in handle.selections}
    assert found == components | {"target": "torch_sdpa"}
    with pytest.raises(ar.AttentionError, match="Did you mean 'draft'"):
        ar.enable(whole, components={"drafts": "torch_sdpa"})


def test_a_wrapper_of_one_model_answers_to_both_names():
    for name in ("vision_tower", "policy"):
        handle = ar.enable(nn.ModuleDict({"policy": tiny("llava")}), components={name: "seven"}, registry=sevens())
        assert [each.backend for each in handle.selections] == ["seven", "seven" if name == "policy" else "torch_sdpa"]


@torch.no_grad()
def test_a_pooling_head_that_asks_for_weights_runs_as_before():
    import transformers

    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)).eval()
    own = Baseline(model, lambda own: own(**inputs_for("vit", None)).pooler_output)
    handle = ar.enable(model)
    own.check(model)
    (cause,) = handle.unreached
    assert cause.startswith("MultiheadAttention: it asks for the attention weights")


@pytest.mark.slow
def test_it_compiles_as_one_graph_that_follows_its_handle():
    model = nn.Sequential(GPT(layers=1), nn.Linear(65, 8), nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True))
    torch._dynamo.reset()
    compiled, own = torch.compile(model, backend="aot_eager", fullgraph=True), Baseline(model, with_gradients(TOKENS))
    with ar.enable(model):
        own.check(compiled)
    with torch.no_grad():
        before = model.eval()(TOKENS)
        torch.testing.assert_close(compiled(TOKENS), before)
        with ar.enable(model, "seven", registry=sevens()) as handle, handle.record():
            torch.testing.assert_close(compiled(TOKENS), model(TOKENS))
        assert [each.calls for each in handle.usage] == [2, 2]
        torch.testing.assert_close(compiled(TOKENS), before)


@pytest.mark.slow
def test_a_graph_break_inside_a_routed_method():
    def forward(self, x):
        first = helper(x + 1)
        torch._dynamo.graph_break()
        return first + helper(x)

    torch._dynamo.reset()
    ar.enable(model := module_with(forward), "seven", registry=sevens())
    assert torch.compile(model, backend="eager")(X).eq(14).all()
    assert not helper(X).eq(7).any()
