"""The conformance kit finds planted faults, and passes only what really ran."""

import dataclasses
import json
import threading

import pytest
import torch

import attn_registry as ar
from attn_registry._cli.main import main
from attn_registry._isolation.worker import packed
from attn_registry.testing import assert_conforms, check_call, sample_call, verify
from attn_registry.testing._case import Case
from attn_registry.testing._checker import _Child
from faulty import FAULTS, WINDOWS, after, changed, hangs_with_the_causal_rule, planted
from imaginary import backend, registry, small

pytestmark = pytest.mark.slow


def test_torch_sdpa_passes(device):
    (report,) = verify("torch_sdpa", device=device).backends
    assert (report.failures, report.notes) == ([], [])
    assert report.passed > 900


def test_the_carrier_of_the_planted_faults_passes_without_one():
    features = (
        *WINDOWS,
        "gqa",
        "softcap",
        "sinks",
        "lse",
        "grad",
        "lse_grad",
        "dropout",
        "deterministic",
        "cuda_graph",
    )
    assert_conforms(planted(features))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_its_code_fails_when_pasted(fault):
    faulty, message, call = FAULTS[fault]
    report = verify(faulty)
    assert not report.ok
    (failure, *_) = report.backends[0].failures
    assert message in failure.message
    assert call in failure.code
    if failure.kind != "crash":
        with ar.use(registry=registry(faulty)), pytest.raises((AssertionError, RuntimeError)):
            exec(failure.code, {})


ZEROS = after(lambda call, out, lse: (out * 0, lse))
LOST_SPLIT = changed(k=lambda call: call.k[:, 4096:], v=lambda call: call.v[:, 4096:])


@pytest.mark.parametrize(
    ("faulty", "needs", "words"),
    [
        (planted(around=ZEROS), (), "the output is all but zero"),
        (planted(around=ZEROS, approximate=True), (), "the output is all but zero"),
        (planted(around=LOST_SPLIT), (), "of its length"),
        (planted(["grad"], around=changed(k=lambda call: call.k.detach())), "grad", "gradient of k is all but zero"),
    ],
)
def test_a_fault_shows_where_the_right_values_are_smaller_than_the_tolerance(faulty, needs, words):
    spec = ar.Spec(num_heads=1, head_size=16, dtype="bfloat16", needs=needs)
    check_call(ar.Attention(spec, "torch_sdpa", "cpu"), [1], [65536])
    with pytest.raises(AssertionError, match=words):
        check_call(ar.Attention(spec, "planted", "cpu", registry=registry(faulty)), [1], [65536])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_host_sync_is_found():
    reads = planted(["cuda_graph"], around=after(lambda call, out, lse: (out + 0 * out.sum().item(), lse)))
    (report,) = verify(dataclasses.replace(reads, hardware=["cuda"])).backends
    assert {each.kind for each in report.failures} == {"sync"}


def test_only_an_error_that_spoils_the_device_costs_the_process(monkeypatch):
    def refuses(*arguments, **options):
        raise RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")

    child = _Child(packed("planted", (planted(around=refuses), {})), "planted", "cpu")
    case = Case(ar.Spec(num_heads=1, head_size=16, dtype="bfloat16"), (1,), (1,))
    assert (child(case).kind, child(case).fatal) == ("error", False)
    monkeypatch.setattr(torch, "rand", refuses)
    assert child(case).fatal


def test_a_hang_is_a_finding_and_the_other_cases_still_run():
    (report,) = verify(planted(["causal"], around=hangs_with_the_causal_rule), timeout=10).backends
    assert [(each.kind, each.message) for each in report.failures] == [("timeout", "no answer within 10 s")]
    assert (report.failed, report.skipped, report.passed > 30) == (1, 0, True)


def test_a_constructor_that_fails_is_a_finding():
    with pytest.raises(AssertionError, match="OSError: no library"):
        assert_conforms(backend("planted", {"forms": "dense"}, build=lambda setup: exec("raise OSError('no library')")))


def test_nothing_run_is_never_a_pass():
    def refuses(setup):
        yield ar.Rejection("no", "takes nothing")

    for idle, why in [
        (backend("elsewhere", hardware=[ar.Hardware("cuda", sm=[1])]), "needs cuda, found cpu"),
        (planted(limits=refuses), "decline every case with bfloat16, dense"),
        (planted(metadata=[ar.Option("step", required=True)]), "needs a value for step"),
    ]:
        with pytest.raises(AssertionError, match=f"(?s)0 passed, 0 failed.*{why}"):
            assert_conforms(idle)


def test_declared_limits_are_respected_and_counted():
    def limits(setup):
        yield ar.CallLimit("one_query", "crashes on one query", lambda extent: 1 in extent.q_lens)

    report = verify(
        planted(around=lambda kernel, call: kernel.inner.run(call) if call.q.shape[1] > 1 else 0, limits=limits)
    )
    assert (report.ok, report.backends[0].skipped > 0) == (True, True)


def test_variants_options_and_metadata():
    def around(kernel, call):
        out, lse = kernel.inner.run(call)
        return out * kernel.setup.options["gain"] + (kernel.setup.variant == "bad") + call.batch.metadata["shift"], lse

    family = planted(
        around=around,
        variants=[ar.Variant(name="good"), ar.Variant(name="bad")],
        options=[ar.Option("gain", float, required=True, example=1)],
        metadata=[ar.Option("shift", required=True, example=0)],
    )
    (report,) = verify(family).backends
    assert (report.passed > 0, [each.variant for each in report.failures]) == (True, ["bad"])
    (failure,) = verify("good", backend_options={"good": {"gain": 2}}, registry=registry(family)).backends[0].failures
    assert "backend_options={'good': {'gain': 2}}" in failure.code


def test_an_approximate_backend_is_held_to_the_tolerance_that_it_states():
    rough = after(lambda call, out, lse: (out * 1.2, lse))
    assert "only checked to be finite" in str(verify(planted(around=rough, approximate=True)))
    verdicts = [verify(planted(around=rough, approximate=True, tolerance=each)).ok for each in (0.3, 0.05)]
    assert verdicts == [True, False]


def test_a_declaration_that_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(ar.AttentionError, match="cannot be sent to a worker"):
        verify(planted(around=lambda kernel, call: lock))


def test_sample_call_gives_the_tensors():
    layer = ar.Attention(small(form="prefill", needs="sinks"), device="cpu")
    sample = sample_call(layer, [2, 0], [5, 3])
    assert sample.k.isnan().any()
    assert layer(sample.q, sample.k, sample.v, layer.plan(**sample.step), **sample.options).isfinite().all()


def test_the_command(capsys):
    made = ar.Registry(installed=False)
    made.register(backend("elsewhere", hardware=[ar.Hardware("cuda", sm=[1])]))
    with ar.use(registry=made):
        assert main(["verify"]) == 1
        assert "Nothing was verified." in capsys.readouterr().out

        made.register(planted())
        assert main(["verify", "--json"]) == 0
        out, err = capsys.readouterr()
        assert [(each["name"], each["verdict"]) for each in json.loads(out)["backends"]] == [
            *(("elsewhere", "not run"), ("planted", "passed"))
        ]
        assert "planted: 0 of" in err
        assert main(["verify", "--backend", "elsewhere"]) == 1
        assert main(["verify", "--platform", "h100"]) == 2
        assert "no device 'h100' here" in capsys.readouterr().err

        made.unregister("planted")
        made.register(FAULTS["ignored window"][0])
        assert main(["verify", "--backend", "planted"]) == 1
        assert "\n    check_call(attn, q_lens=[1], kv_lens=[5])" in capsys.readouterr().out
