"""These fields would change a reply on another server. Here they are accepted, with a warning.

Each table gives the values with which a field does nothing anywhere, and so draws no warning.
"""

from collections.abc import Iterator, Mapping

from pydantic import BaseModel

NeutralValues = Mapping[str, tuple[object, ...]]

SAMPLERS: NeutralValues = {
    "adaptive_target": (-1, 0),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "banned_strings": ([],),
    "best_of": (1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "guidance_scale": (1,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "repetition_detection": (),
    "samplers": ([], ""),
    "smoothing_factor": (0,),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}
PROMPT_OPTIONS: NeutralValues = {
    "cache_salt": ("",),
    "chat_template": ("",),
    "documents": ([],),
    "lora": ([],),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
}
REPLY_OPTIONS: NeutralValues = {
    "echo": (False,),
    "grammar_lazy": (False,),
    "guided_whitespace_pattern": ("",),
    "include_stop_str_in_output": (False,),
    "logprob_token_ids": ([],),
    "logprobs": (False,),
    "n": (1,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "stop_sequences": ([],),
    "structural_tag": ("",),
    "t_max_predict_ms": (-1, 0),
}
# A dialect that declares one of these names serves it, and does not warn.
ON_EVERY_ROUTE: NeutralValues = {**SAMPLERS, **PROMPT_OPTIONS, **REPLY_OPTIONS}

IN_STRUCTURED_OUTPUTS: NeutralValues = {
    "disable_additional_properties": (False,),
    "structural_tag": ("",),
    "whitespace_pattern": ("",),
}
# These limit a penalty to the last tokens, so they matter only beside one.
PENALTY_WINDOWS: NeutralValues = {"repeat_last_n": (-1,), "repetition_penalty_range": (0,)}
THINKING_OPTIONS: NeutralValues = {
    "enable_thinking": (),
    "include_reasoning": (True,),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "think": (),
    "thinking_budget": (-1,),
    "thinking_budget_tokens": (-1,),
    "thinking_token_budget": (-1,),
}
IN_REASONING: NeutralValues = {"exclude": (False,), "max_tokens": ()}
IN_OUTPUT_CONFIG: NeutralValues = {"task_budget": ()}

IN_CHAT: NeutralValues = {
    "audio": (),
    "modalities": ([], ["text"]),
    "moderation": (),
    "verbosity": ("medium",),
    "web_search_options": (),
}
IN_RESPONSES: NeutralValues = {
    "context_management": ([],),
    "conversation": ("",),
    "max_tool_calls": (),
    "moderation": (),
    "prompt": (),
}
IN_MESSAGES: NeutralValues = {
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "thread": (),
}
# With these Ollama drops the start of a conversation that outgrows the context.
IN_OLLAMA: NeutralValues = {"shift": (False,), "truncate": (False,)}


def ignored_fields(model: BaseModel, table: NeutralValues, prefix: str = "") -> Iterator[str]:
    """Yields a warning for each field of the table that the model keeps as an undeclared extra."""
    for name, value in (model.model_extra or {}).items():
        if name in table and value is not None and value not in table[name]:
            yield f"{prefix}{name} is not supported, and is ignored"
