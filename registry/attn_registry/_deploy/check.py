"""From a command to a verdict: reads it, applies its engine's rules, and tries the remedies."""

import argparse
import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from .._data.errors import AttentionError
from .._data.platform import Platform
from .._data.text import listed
from .._machine.resolve import PlatformLike, resolve_platforms
from .._models.layers import Model
from .._registry.catalog import Catalog
from .._registry.registry import Registry
from .._select.scope import registry_in_force
from .command import Command, NoServerError, is_manifest, read_command, read_manifest
from .config_file import merge_config_file
from .engine import DEFAULT_ENGINE, PHASES, Server, find_engine, flag_of, key_of
from .launch import launch_args
from .masking import masked_words, secret_variables
from .model import find_model
from .report import Deployment, Findings, Problem
from .state import Launch
from .user_flags import Reader, UserFlags

FlagsLike: TypeAlias = str | Sequence[str] | Mapping[str, Any] | argparse.Namespace

# The errors that no model and no other flag can change.
_CERTAIN = ("hardware", "unknown_backend", "value", "graph", "dcp", "conflict", "divisible")
# The warnings about a backend that starts, but does not compute what the model was trained with.
_WRONG_RESULTS = ("dense", "softcap", "unsharded")
_BACKEND = "attention_backend"
# Every result has these keys, whatever its engine. None means that a setting is unknown or does not apply.
_RESOLVED = (
    *(f"{phase}_{what}" for phase in PHASES for what in ("backend", "variant")),
    *("dtype", "kv_cache_dtype", "page_size", "chunked_prefill_size", "disable_radix_cache", "enable_mis"),
    *("disaggregation_mode", "load_balance_method", "tp_size", "attn_cp_size"),
    *("dcp_size", "dcp_comm_backend", "dcp_replicate_q_proj"),
    *(f"cuda_graph_{what}" for what in (*PHASES, "config")),
)


def check_deployment(
    flags: FlagsLike,
    platform: PlatformLike = None,
    strict: bool = False,
    env: Mapping[str, str] | None = None,
    *,
    registry: Registry | None = None,
    engine: str | None = None,
) -> Deployment:
    """Validate and resolve a server's launch flags. Wrong flags are errors in the result, not exceptions.

    Args:
        flags: A command or its flags, as a line or a list; a mapping of flags; or a Kubernetes object. These are
            judged by the engine's own backends. A runner's argparse namespace is judged by the registered ones.
        platform: A name such as "h100", a device such as "cuda:1", a snapshot's path, or a `Platform`. By default,
            this machine.
        strict: It is an error if the server overrides a value that the user wrote, or if something is unknown.
        env: The server's environment variables; by default, this process's.
        registry: A private registry to use in place of the one in force.
        engine: "sglang" or "vllm", for flags without their program. By default, "sglang".

    Returns:
        The verdict, with the resolved settings.

    Raises:
        AttentionError: `flags` has another type, the engine is unknown, or the platform is unknown or has different
            devices.
    """
    platforms = resolve_platforms(platform)
    if len(platforms) > 1:
        raise AttentionError(
            f"A check is for one kind of device. Name one of {listed(each.name for each in platforms)}."
        )
    return check_each(flags, platforms, strict, env, registry, engine)[0]


def check_each(
    flags: FlagsLike,
    platforms: Sequence[Platform],
    strict: bool,
    env: Mapping[str, str] | None = None,
    registry: Registry | None = None,
    engine: str | None = None,
) -> list[Deployment]:
    """The flags, the file and the model's config are read once for all."""
    fallback, findings = find_engine(engine or DEFAULT_ENGINE), Findings(strict)
    try:
        command, values = _command(flags, engine is not None)
    except NoServerError as error:
        findings.unknown("no_server", "the command", str(error), "Give one command of SGLang or vLLM, or its flags")
    except AttentionError as error:
        if not isinstance(flags, Sequence | Mapping):
            raise
        findings.error("command", "the command", str(error))
    if findings.unknowns or findings.errors:
        return [_result(each, fallback.name, findings.copy(), set()) for each in platforms]

    own = command.engine or fallback
    runner = isinstance(flags, argparse.Namespace) and engine is None
    server = own.server("runner" if runner else "server")
    # The model says which parser the server uses, so the flags are first read only to find it.
    model, about_model = find_model(server, _read(server, command, values, findings.copy()), command)
    server = server if runner else own.server(own.dispatch(command, model))
    user_flags = _read(server, command, values, findings)
    findings.unknowns += about_model.unknowns
    findings.warnings += about_model.warnings
    findings.assumed += about_model.assumed
    if command.hidden_variables:
        findings.assumed.append("the file of variables that it names sets none that bears on attention")
    outer = dict(os.environ if env is None else env)
    inherited = {name: value for name, value in outer.items() if command.inherits is None or name in command.inherits}
    catalog, named = registry_in_force(registry)._catalog(), bool(command.engine or engine)
    check = _Check(own.name, server, catalog, model, user_flags, inherited | dict(command.variables), named, findings)
    secrets = secret_variables(outer) | secret_variables(command.shell_variables) | secret_variables(command.variables)
    for entry in (*user_flags.entries, *user_flags.file_entries):
        secrets |= {word.partition("=")[2] or word for word in {*entry.words} - {*masked_words(entry.words)}}
    return [check.on(each, secrets) for each in platforms]


def _command(flags: FlagsLike, engine_given: bool) -> tuple[Command, Mapping[Any, Any]]:
    """The command, and the flags that came as a mapping."""
    if isinstance(flags, argparse.Namespace):
        return Command(), vars(flags)
    if isinstance(flags, Mapping):
        return (read_manifest(flags, engine_given), {}) if is_manifest(flags) else (Command(), flags)
    if isinstance(flags, Sequence):
        return read_command(flags, engine_given), {}
    raise AttentionError(f"flags must be a list, a mapping or an argparse namespace, not {type(flags).__name__}.")


def _read(server: Server, command: Command, values: Mapping[Any, Any], findings: Findings) -> UserFlags:
    reader = Reader(server, findings, command.shell_variables)
    reader.read_words(command.words)
    reader.read_mapping(values)
    merge_config_file(reader.user_flags, server, command, findings)
    return reader.user_flags


@dataclass(frozen=True)
class _Check:
    """A command that has been read, ready for any platform."""

    engine: str
    server: Server
    catalog: Catalog
    model: Model
    user_flags: UserFlags
    env: Mapping[str, str]
    engine_named: bool
    findings: Findings

    def on(self, platform: Platform, secrets: set[str]) -> Deployment:
        launch = self._run(platform, {})
        findings = launch.findings
        if launch.edits and not findings.errors:
            # The verdict speaks for the changed flags, so they must pass too.
            changed = self._run(platform, launch.edits).findings
            findings.errors, findings.curable = changed.errors, changed.curable
        self._add_remedies(launch)
        if findings.unknowns:
            doubtful = [
                each for each in findings.errors if each.code not in _CERTAIN and each not in self.findings.errors
            ]
            findings.errors = [each for each in findings.errors if each not in doubtful]
            findings.warnings += [replace(each, message=f"As far as is known: {each.message}") for each in doubtful]
        passed = not findings.errors and not findings.unknowns
        return replace(
            _result(platform, self.engine, findings, secrets, self._launch_args(launch) if passed else []),
            not_checked=list(dict.fromkeys(self.user_flags.not_checked)),
            resolved=_resolved(launch.settings) | launch.resolved,
            engine_backends={phase: launch.backends.get(phase) for phase in PHASES},
        )

    def _run(self, platform: Platform, instead: Mapping[str, Any]) -> Launch:
        user_flags = copy.copy(self.user_flags)
        user_flags.values = {key: value for key, value in {**user_flags.values, **instead}.items() if value is not None}
        settings = {flag.key: user_flags.values.get(flag.key, flag.default) for flag in self.server.flags}
        launch = Launch(
            self.catalog, platform, self.model, user_flags, self.env, self.engine_named, self.findings.copy(), settings
        )
        self.server.rules(launch)
        return launch

    def _launch_args(self, launch: Launch) -> list[str]:
        # Defaults depend on what is typed, so a value that the server replaces is rewritten only if all else stays.
        written = launch.edits | {key: launch.settings[key] for key in launch.overridden}
        again = self._run(launch.platform, written) if launch.overridden else launch
        before, after = ((_resolved(each.settings) | each.resolved, each.backends) for each in (launch, again))
        same = before == after and not again.findings.errors
        return launch_args(self.server, self.user_flags, written if same else launch.edits, launch.findings)

    def _add_remedies(self, launch: Launch) -> None:
        """Advises only a backend with which the same command, checked again, loses these errors and gains none."""
        findings = launch.findings
        if not findings.curable:
            return
        blamed = [key for each in findings.curable if (key := key_of(each.flag)).endswith(_BACKEND)]
        key = blamed[0] if blamed and blamed[0] in launch.settings else _BACKEND
        default = self._cured(launch, key, None) if launch.typed(key) else None
        names = (*(default.backends.values() if default else ()), *self.server.remedies)
        name = next((each for each in names if self._cured(launch, key, each)), None)
        ways = [f"use {flag_of(key)} {name}"] * bool(name) + [f"drop {flag_of(key)}"] * bool(default)
        remedy = ", or ".join(ways)
        findings.errors = [_with_remedy(each, remedy) if each in findings.curable else each for each in findings.errors]

    def _cured(self, launch: Launch, key: str, name: str | None) -> Launch | None:
        again = self._run(launch.platform, {key: name})
        before, after = (
            {*each.errors, *each.unknowns, *(one for one in each.warnings if one.code in _WRONG_RESULTS)}
            for each in (launch.findings, again.findings)
        )
        used = name is None or (name in again.backends.values() and key not in again.overridden)
        return again if used and after <= before and not again.findings.curable else None


def _resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings.get(key) for key in _RESOLVED} | {"backend_options": {}, "component_attention_backends": {}}


def _with_remedy(problem: Problem, remedy: str) -> Problem:
    hint = ", or ".join(filter(None, (problem.hint.rstrip("."), remedy))) or "use another platform, or other settings"
    return replace(problem, hint=f"{hint[0].upper()}{hint[1:]}.")


def _result(
    platform: Platform, engine: str, findings: Findings, secrets: set[str], words: Sequence[str] = ()
) -> Deployment:
    findings.mask(secrets)
    return Deployment(
        platform=platform.name,
        engine=engine,
        errors=findings.errors + findings.unknowns * findings.strict,
        warnings=findings.unknowns * (not findings.strict) + findings.warnings,
        unknown=findings.unknowns,
        changes=findings.changes,
        not_checked=[],
        assumed=list(dict.fromkeys(findings.assumed)),
        resolved=_resolved({}),
        launch_args=list(words),
    )
