from attn_registry.testing import assert_conforms


def test_every_claim_holds():
    assert_conforms("tutorial")
