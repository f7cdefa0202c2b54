"""A rank's side of snapshots: its state at a step boundary, copied to memory that its agent owns.

    taker        when a snapshot is taken, and how its copy overlaps the next step
    |- pacing    how often `auto` can afford one
    |- copier    copies a state into a buffer
    `- samples   a few values of each tensor, by which a copy is checked
    staging      the copy of a state from which a checkpoint is written
    layout       a state at a boundary, and where its tensors go
    reading      opens a snapshot that the agent holds
    contents     what of the registered objects goes into a snapshot, and how it is put back
    agent        the connection to the agent

A rank's *piece* is its tensors' bytes, then a pickle that describes them, then that pickle's length. Tensors
that all ranks of a node have alike are divided among their pieces, so the node keeps them once.
"""
