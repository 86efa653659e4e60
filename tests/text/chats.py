"""Chat templates that use each feature of their environment, and conversations to put in them.

`python -m tests.text.chats`, with transformers installed, records what it renders in chats.json.
"""

import json
from pathlib import Path

RECORDED = Path(__file__).with_suffix(".json")
SPECIAL_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "extra_special_tokens": {"image_token": "<unk>"},
}
TOOLS = [{"type": "function", "function": {"name": "météo", "parameters": {"z": "<b>", "a": [1, None]}}}]
USER = {"role": "user", "content": " Hi {{ 1 }} "}
TURNS = [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "content": "Well, "}]
PARTS = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b "}]
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}],
}
THOUGHT = {"role": "assistant", "reasoning": "Hmm", "content": "Yes"}

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
PLAIN += "{% if add_generation_prompt %}[assistant]{% endif %}"
READS_PARTS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else image_token }}{% endfor %}{% endif %};{% endfor %}"
)
REASONS = "{% for m in messages %}<{{ m.reasoning_content }}|{{ m.thinking }}>{{ m.content }}.{% endfor %}"
NAMED = [{"name": name, "template": f"the {name} one"} for name in ("default", "tool_use", "rag")]
CONTINUE = {"continue_final_message": True}

# For each name: the template, the messages and the options.
CASES = {
    "plain": (PLAIN, TURNS, {}),
    "no generation prompt": (PLAIN, TURNS, {"add_generation_prompt": False}),
    "special tokens": ("{{ bos_token }}{{ eos_token }}{{ image_token }}{{ pad_token }}", TURNS, {}),
    "a token overridden": ("{{ bos_token }}", TURNS, {"bos_token": "!"}),
    "whitespace": ("  {% for m in messages %}\n\t{{ m.role }}\n  {% endfor %}\nend\n", TURNS, {}),
    "loop controls": (
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
        "{{ m.role }}{% break %}{% endfor %}",
        TURNS,
        {},
    ),
    "generation": (
        "{% set x = 1 %}{% for m in messages %}\n  {%- generation -%}\n {% set x = 2 %}"
        "{{ loop.index }}{{ x }}\n{% endgeneration %}\n{{ x }}{% endfor %}",
        TURNS,
        {},
    ),
    "namespace, macro and dict": (
        "{% macro twice(x) %}{{ x }}{{ x }}{% endmacro %}{% set ns = namespace(n=0) %}{% for m in messages %}"
        "{% set ns.n = ns.n + 1 %}{% endfor %}{{ twice(ns.n) }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}",
        TURNS,
        {},
    ),
    "tojson": (
        "{{ tools | tojson }}{{ tools | tojson(indent=1) }}{{ tools | tojson(True) }}"
        "{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}",
        TURNS,
        {"tools": TOOLS},
    ),
    "the date": ("{{ strftime_now('%Y') | length }}{{ strftime_now(format='%%') }}", TURNS, {}),
    "no tools": ("{{ tools is none }}{{ documents is none }}{{ tools is defined }}", TURNS, {}),
    "documents": ("{{ documents[0].title }}{{ mood }}", TURNS, {"documents": [{"title": "T"}], "mood": 1}),
    "a null content": ("{{ messages[1].content }}{{ messages[1].tool_calls | tojson }}", [USER, CALL], {}),
    "reasoning": (REASONS, [USER, THOUGHT], {}),
    "parts": (READS_PARTS, [USER, {"role": "user", "content": PARTS}], {}),
    "parts as JSON": ("{{ messages[0].content | tojson }}", [{"role": "tool", "content": PARTS}], {}),
    "continued": (PLAIN, TURNS, CONTINUE),
    "continued and trimmed": (PLAIN.replace("m.content", "m.content | trim"), TURNS, CONTINUE),
    "continued, said before": (PLAIN, [USER, {"role": "assistant", "content": "s"}], CONTINUE),
    "continued from nothing": (PLAIN, [USER, {"role": "assistant", "content": ""}], CONTINUE),
    "continued in parts": (READS_PARTS, [{"role": "assistant", "content": PARTS}], CONTINUE),
    "continued reasoning": (
        PLAIN.replace("m.content", "m.thinking"),
        [USER, THOUGHT],
        {"continue_final_message": "reasoning_content"},
    ),
    "the default of several": (NAMED, TURNS, {}),
    "the one for tools": (NAMED, TURNS, {"tools": TOOLS}),
    "one by name": (NAMED, TURNS, {"chat_template": "rag"}),
    "the caller's own": (NAMED, TURNS, {"chat_template": "{{ messages | length }}"}),
}


def record():
    import tokenizers
    import transformers

    texts = {}
    for name, (template, messages, options) in CASES.items():
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=template, **SPECIAL_TOKENS
        )
        options = {"add_generation_prompt": "continue_final_message" not in options} | options
        texts[name] = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    RECORDED.write_text(
        json.dumps({"transformers": transformers.__version__, "texts": texts}, indent=1) + "\n"
    )


if __name__ == "__main__":
    record()
