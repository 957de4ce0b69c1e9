version: 1
backend: triton/auto
components:
  vae: torch_sdpa
  transformer.cross: fa3/auto
backend_options:
  flashinfer: {workspace_mib: 64}
measurements: measurements_41d650f.json
deny:
  - backend: [fa3, flashinfer]
    platform: [h100]
    spec: {head_size: ">64", features: [window]}
    reason: an example
  - backend: trtllm_mha
    packages: {flashinfer-python: ">=0.7,<0.8"}
    platform: {sm: 100}
    reason: another example
