"""The Python side of remuster, which keeps distributed jobs running through faults.

The `remuster` binary carries this package and loads it into each Python rank.
"""
