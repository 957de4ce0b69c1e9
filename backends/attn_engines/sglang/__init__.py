"""SGLang 1.0.1: its server for language models, and that for diffusion models."""

from attn_registry._deploy.command import Command
from attn_registry._deploy.engine import Engine
from attn_registry._models.layers import ASSUMED, Model

_DIFFUSION_ONLY = ("--num-gpus", "--ulysses-degree", "--ring-degree", "--sp-degree", "--enable-cfg-parallel")


def _dispatch(command: Command, model: Model) -> str:
    words = [part for word in command.words for part in word.replace("_", "-").split("=", 1)]
    if "--model-type" in words[:-1] and (kind := words[words.index("--model-type") + 1]) != "auto":
        return "diffusion" if kind == "diffusion" else "server"
    if model.diffusion or command.program[-1:] == ("generate",):
        return "diffusion"
    components = bool(command.program) and any(word.startswith("--component-attention-backends") for word in words)
    hinted = components or any(flag in words for flag in _DIFFUSION_ONLY)
    return "diffusion" if hinted and model is ASSUMED else "server"


ENGINE = Engine(
    name="sglang",
    programs=((r"(-m)?sglang(_router)?\.launch_server",), ("sglang", "serve|generate")),
    servers={
        "server": f"{__name__}.server:SERVER",
        "runner": f"{__name__}.server:RUNNER",
        "diffusion": f"{__name__}.diffusion:SERVER",
    },
    dispatch=_dispatch,
)
