"""The grammars that constrain a reply, written in Lark and compiled by llguidance.

`grammars` writes and compiles a request's grammar with the builder in `lark`. `client_grammar`
checks a grammar that the client sent, which `gbnf` translates if it is in llama.cpp's notation.
"""
