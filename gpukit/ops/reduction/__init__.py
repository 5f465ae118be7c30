"""The planner and the launches that softmax and layernorm share. Start at plan.py."""
