"""Running a padded batch in a few passes, each over rows of similar length and with less padding.

`passes` cuts a batch, `check` finds out once whether and how a program's batches may be cut, and
`comparisons` has what must stay the same in training and in validation. `trimmer` puts these
together for a replica.
"""
