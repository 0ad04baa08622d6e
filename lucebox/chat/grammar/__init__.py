"""The grammars that constrain a reply, written in Lark and enforced by llguidance.

`grammars` writes a request's grammar with the builder in `lark`, and `relaxation` loosens what
fails its `trials`. `client_grammar` checks a grammar that the client sent, which `gbnf` translates
if it is in llama.cpp's notation. `matcher` gives the token masks.

A grammar can make llguidance overflow its stack, fill the memory or hold the GIL. So the daemon
never loads it: it runs in the processes of `worker`, which `sandbox` starts and talks to.
"""
