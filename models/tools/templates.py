"""Chat templates that use what published ones use, and what Jinja2 renders for them under transformers' settings."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vocabularies import CHATML

MESSAGES = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": 'Is 1 < 2 & "é" 🙂?\n'},
    {"role": "assistant", "content": "<think>\nhmm\n</think>\n\nYes."},
    {"role": "user", "content": "Why?"},
]

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A <name>, as in "Zürich"'},
        "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "From today"},
        "exact": {"type": ["boolean", "null"], "default": False},
        "near": {"type": "object", "properties": {"km": {"type": "number", "maximum": 2.5}}, "required": ["km"]},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}},
    {
        "type": "function",
        "function": {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {
    "city": "Zürich's",
    "days": [1, 2],
    "exact": True,
    "near": {"km": 1.0, "unit": None},
    "unit": None,
    "n": 1e-05,
}
CALLING: list[dict[str, Any]] = [
    {"role": "user", "content": "Rain?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Ask.",
        "thinking": "Ask.",
        "tool_calls": [
            {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
        ],
    },
    {"role": "tool", "content": '{"rain": true}', "tool_call_id": "call00001", "name": "weather"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "So.", "thinking": "So."},
    {"role": "user", "content": "Thanks"},
]
CONVERSATIONS: list[dict[str, Any]] = [
    {"name": f"{name}, thinking {thinking}", "messages": messages, "tools": tools, "thinking": thinking}
    for name, messages, tools in [
        ("a question", CALLING[:1], None),
        ("a history", MESSAGES, None),
        ("tools", MESSAGES[:2], TOOLS),
        ("a result", CALLING[:3], TOOLS),
        ("an earlier call", CALLING, TOOLS),
    ]
    for thinking in (None, True, False)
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
{{ messages[-1] | tojson(ensure_ascii=true) }} {{ 0.00001 }} {{ 1e16 | string }} {{ 0.5 }} {{ tools is iterable }}
{{ tools | tojson(ensure_ascii=true) }}
{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('|') }}""",
]


def tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def cases(sources: dict[str, str]) -> dict[str, Any]:
    """Where Jinja2 fails, the expected text is null."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    fixed = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True, "documents": None}

    def render(source: str, given: dict[str, Any]) -> str | None:
        switches = {
            name: given["thinking"] for name in ("enable_thinking", "thinking") if given["thinking"] is not None
        }
        try:
            return environment.from_string(source).render(
                fixed | switches, messages=given["messages"], tools=given["tools"]
            )
        except (TemplateError, TypeError):
            return None

    each = [
        {"name": name, "source": source, "expected": [render(source, given) for given in CONVERSATIONS]}
        for name, source in sources.items()
    ]
    return {"conversations": CONVERSATIONS, "cases": each}
