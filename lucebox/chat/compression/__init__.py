"""Prefill compression (PFlash) is one stage that turns a conversation into a shorter one.

The stage has ended before the scheduler gets a request, and `generation` joins the two.

When a request arrives, `compressor` makes a plan:
    routing    lists the ways in which the prompt may be compressed, with what `sessions` know
    spans      finds the text that may be shortened, and the query to rank it by
    planner    sizes each route in tokens, and `budget` chooses one that fits the context

In a compression thread, `pruner` carries the plan out:
    chunks     splits the spans, for lucebox.runtime.scorer to score
    selection  keeps the best chunks, and those that `anchors` finds by their wording
"""
