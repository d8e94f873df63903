"""Tells a reply's reasoning, answer and tool calls apart, and holds each to its grammar.

    chat template ─► probe ─► CallFormat ─┬─► call_grammar ─► Guide, which says what may be drawn
                                          └─► CallParser, inside the ReplyParser, which reads what was

`ReplyFormat` is all that is known of one model, and `ReplyReader` joins a parser and a guide for one sequence.
"""
