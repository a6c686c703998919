"""The CPU provider: its rewrites and its schedules."""
