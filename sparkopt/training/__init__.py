"""The driver's side of a fit: the loop, its options, the user's objects, schedules and stopping."""
