"""A search's plan and its scores, in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantui.core.search_scores import SearchScores
from quantui.core.units import format_duration, format_size
from quantui.results import search_text

if TYPE_CHECKING:
    from quantui.planning.plan import Plan, PlannedSearch


def of_search_plan(plan: Plan, search: PlannedSearch) -> str:
    vram = f", {format_size(plan.quantize_vram_bytes)} of VRAM" if plan.quantize_vram_bytes else ""
    rows = [
        ("Model", f"{plan.model}, {plan.parameters / 1e6:,.0f}M parameters in {plan.blocks} blocks"),
        ("Search", f"for the smallest size that keeps {search_text.asked(search.keep_score)} of the task's score"),
        ("Rows", f"{search.search_rows:,} to search on, and {search.confirmation_rows:,} to confirm the pick"),
        ("Download", format_size(plan.download_bytes) if plan.download_bytes else "none"),
        ("Sizes", f"at most {search.usual_quantizations} of these, if the first pick is confirmed"),
        *(
            (f"  {size.name}", f"{format_size(size.output_bytes)}, made in {format_duration(size.seconds)}")
            for size in search.sizes
        ),
        ("Time", f"about {format_duration(search.likely_seconds)} on {plan.device}"),
        ("  at most", f"{format_duration(plan.seconds)}, if every size is made and every reply is as long as allowed"),
        ("Memory, at most", f"{format_size(plan.quantize_peak_bytes)} of RAM{vram}"),
        ("Disk, at most", format_size(search.disk_bytes)),
        (
            "Free now",
            f"{format_size(plan.available_ram_bytes)} of RAM, {format_size(plan.available_disk_bytes)} of disk",
        ),
    ]
    return "\n".join([_columns(rows), "", plan.verdict, *(f"- {line}" for line in (*plan.problems, *plan.notes))])


def of_search(scores: SearchScores) -> str:
    table = _columns([search_text.HEADINGS, *search_text.table(scores)])
    return f"{table}\n{search_text.key(scores)}\n\n{search_text.verdict(scores)} {search_text.certainty(scores)}"


def _columns(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)
