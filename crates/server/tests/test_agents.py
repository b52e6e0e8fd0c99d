"""Real coding agents, set up as docs/agents.md says, finish a turn with a tool call. Each must be on the PATH."""

import json
import os
import shutil
import subprocess

import parrot
import pytest

# The model calls the shell until it sees a result. The template hides the rest, which keeps the prompt short.
TEMPLATE = ".{% for m in messages if m.role == 'tool' and 'hi42' in m.content %}@done{% endfor %}"
CODEX = """
model = "m"
model_provider = "vkinfer"
model_context_window = 65536
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false

[model_providers.vkinfer]
name = "vkinfer"
base_url = "{url}/v1"
"""


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX.format(url=url))
    return ["exec", "--skip-git-repo-check", "-s", "workspace-write", "Greet"], {}


def claude(url, home):
    models = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS"))]
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536"}
    env |= dict.fromkeys(models, "m") | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return ["-p", "Greet", "--allowedTools", "Bash(echo *)"], env


def opencode(url, home):
    models = {"m": {"limit": {"context": 65536, "output": 8192}}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": models}
    (home / "opencode.json").write_text(json.dumps({"model": "vkinfer/m", "provider": {"vkinfer": provider}}))
    offline = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    return ["run", "Greet"], {f"OPENCODE_DISABLE_{name}": "1" for name in offline} | {"npm_config_offline": "true"}


def cn(url, home):
    model = {"name": "m", "provider": "openai", "model": "m", "apiBase": f"{url}/v1", "capabilities": ["tool_use"]}
    config = {"name": "local", "version": "1.0.0", "schema": "v1", "models": [model]}
    quiet = {f"CONTINUE_{name}": "0" for name in ("TELEMETRY_ENABLED", "CLI_ENABLE_TELEMETRY", "METRICS_ENABLED")}
    (home / "config.yaml").write_text(json.dumps(config))
    return ["--config", home / "config.yaml", "--allow", "Bash", "-p", "Greet"], quiet


@pytest.mark.parametrize(
    ("agent", "tool", "key"),
    [
        (codex, "exec_command", "cmd"),
        (claude, "Bash", "command"),
        (opencode, "bash", "command"),
        (cn, "Bash", "command"),
    ],
)
def test_an_agent_runs_a_command_and_reports(serve, tmp_path, agent, tool, key):
    program = shutil.which(agent.__name__) or pytest.skip(f"{agent.__name__} is not installed")
    call = [
        "<think>",
        "Hm.",
        "</think>",
        "<tool_call>",
        f'{{"name": "{tool}", "arguments": {{"{key}": "echo ',
        'hi42"}}',
    ]
    model = parrot.write(tmp_path / "m.gguf", call, {"done": ["It printed", " the greeting"]}, TEMPLATE)
    server = serve(model)
    arguments, env = agent(server.url, tmp_path)
    env |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    done = subprocess.run(
        [program, *arguments], env=env, cwd=tmp_path, input="", capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "It printed the greeting" in done.stdout, done.stderr
