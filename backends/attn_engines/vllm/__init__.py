"""vLLM 0.35."""

from attn_registry._deploy.engine import Engine

ENGINE = Engine(
    name="vllm",
    programs=(("vllm|vllm.entrypoints.cli.main", "serve"), (r"(-m)?vllm\.entrypoints\.(openai\.)?api_server",)),
    images=r"([\w.:-]+/)*vllm-openai[\w-]*([:@]\S+)?",
    servers={"server": f"{__name__}.server:SERVER"},
)
