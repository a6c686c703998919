"""The schedules of `loop.sort`: top-k selection and full sorts."""
