"""Hardware: what this machine has, and which backends run on it."""

import gradio as gr

from quantui.hardware.machine import probe_machine
from quantui.runtime.backends import list_backends
from quantui.web.parts import heading, on, render, view

_FEATURE_NAMES = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512": "AVX-512",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512_bf16": "AVX-512 BF16",
    "amx": "AMX",
}


def hardware_tab(tab: gr.Tab) -> None:
    heading("This machine", "What QuantUI may use here, after any container limits.")
    machine = view(render("waiting", message="Looking at the processor, memory and GPUs…"), "machine")
    heading(
        "Backends", "A backend is the code that runs a model. Chat takes the fastest that works, unless you choose."
    )
    backends = view(
        render("waiting", message="Testing each backend. The first time, this builds the kernels…"), "backends"
    )

    on(tab.select, lambda: render("machine", machine=probe_machine(), names=_FEATURE_NAMES), outputs=machine)
    on(tab.select, lambda: render("backends", backends=list_backends()), outputs=backends)
