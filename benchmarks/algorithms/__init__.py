"""What each algorithm is known for, beside a baseline that was tuned as hard."""
