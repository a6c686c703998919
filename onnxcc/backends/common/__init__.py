"""What the schedules of all targets share: scalar bodies, accesses and math."""
