"""Runs models for the chat tab, the HTTP API, the CLI and Python.

    ModelPool ─► ModelWorker ─► worker process ─┐
                                         Model ─┴─► Scheduler ─► Sequence ─► a backend's Decoder

`Processor` turns a `Request` into prompt tokens, and a `Sequence` turns logits into `CompletionOutput`s.
The scheduler's `Speculator` adds guesses to a pass, from a `Lookup` in the text so far or from a `Drafter`.
`reply`, `request`, `worker` and `pool` are free of torch, for the web process.
"""
