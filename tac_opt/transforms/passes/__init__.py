"""Exact rewrites that reach across ops. Each edits a `Draft` of one subgraph."""
