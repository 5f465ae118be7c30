"""Softmax and layernorm share this planner and these launches. Start reading at plan.py."""
