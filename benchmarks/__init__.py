"""Speed and memory, against what a competent person would write. See docs/performance.md."""
