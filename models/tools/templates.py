"""Chat templates that use what published ones use, and what Jinja2 renders for them under transformers' settings."""

import json
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from vocabularies import CHATML

MESSAGES = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": 'Is 1 < 2 & "é" 🙂?\n'},
    {"role": "assistant", "content": "<think>\nhmm\n</think>\n\nYes."},
    {"role": "user", "content": "Why?"},
]

TEMPLATES = [
    CHATML,
    """{{ bos_token }}
{% if messages[0]['role'] == 'system' %}
    {% set system = messages[0]['content'] | trim %}
    {% set messages = messages[1:] %}
{% endif %}
{% for message in messages %}
    {% if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
    {{- '[INST] ' + (system + '\\n\\n' if loop.first else '') + message.content.strip() + ' [/INST]'
        if message.role == 'user' else message.content ~ eos_token }}
{% endfor %}
""",
    """{%- set state = namespace(last_user=-1) %}
{%- for message in messages[::-1] %}
    {%- if message.role == 'user' and not message.content.startswith('<tool') %}
        {%- set state.last_user = messages | length - 1 - loop.index0 %}{% break %}
    {%- endif %}
{%- endfor %}
{%- for message in messages if message.content is string %}
    {{- message.role | upper }}: {{ message.content.split('</think>')[-1].lstrip('\\n')
        if loop.index0 < state.last_user else message.content }}{{ message.get('name', '') }}
{% endfor %}
{%- if tools is not none %}tools{% endif %}{% if enable_thinking is not defined %}<think>{% endif %}""",
    """{{ messages | tojson }}
{{ messages[:2] | tojson(indent=2) }}
{{ {'b': [], 'a': [1, 2.5, none, true]} | tojson(sort_keys=true, separators=[',', ':']) }}
{{ messages[1] | tojson(ensure_ascii=true) }}
{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('|') }}""",
]


def tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def cases() -> dict[str, Any]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    variables = {
        "messages": MESSAGES,
        "tools": None,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_generation_prompt": True,
    }
    return {
        "messages": MESSAGES,
        "cases": [[source, environment.from_string(source).render(variables)] for source in TEMPLATES],
    }
