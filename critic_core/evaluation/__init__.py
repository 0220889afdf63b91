"""The paper's image and box metrics, and OCR agreement."""

from .scorer import METRICS, Scorer, require_subject
from .summary import ResultRow, format_table, summarize_rows

__all__ = ["METRICS", "ResultRow", "Scorer", "format_table", "require_subject", "summarize_rows"]
