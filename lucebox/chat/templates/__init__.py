"""A checkpoint's Jinja chat template, and the fitting of conversations to what it can express.

At start-up:
    loading           reads the template, and refuses one that can serve no conversation
    template          compiles it, and renders it in the `sandbox`, within the bounds of a `meter`
    template_caps     learns from trial conversations what it can express
    format_detection  chooses the call format that reads its calls back
    thinking_variables  learns how it is told whether to think, and how hard

For each request, `template_adapter` prepares what the template gets:
    history           fits the messages
    image_parts       puts their pictures where the template shows them
    tool_adapter      checks that each tool shows whole, and else has `schema_rewrite` rewrite it
"""
