"""Checking contenders and timing them fairly."""
