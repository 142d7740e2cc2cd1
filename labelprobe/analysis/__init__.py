"""Outcomes and summaries of stored runs. Tables only."""
