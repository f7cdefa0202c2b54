"""The training API: state that outlives a fault, and a loop that is entered again.

    state -> session: form the group, restore, run `train`, park on a fault
              |- link        orders from the agent, and reports to it
              |- group       the process group, and how to break it
              |- restoring   the state of one boundary, from a peer or a checkpoint
              |- loop        what happens at each step boundary
              |   |- snapshots   what this rank needs in order to go back to one
              |   |- updates whether a step that called no optimizer has changed the weights
              |   |- lookahead the batches that the script has fetched ahead
              |   |- departure what is kept of a loop that the script has left early
              |   `- pitfalls  what the script does that a recovery could not repeat
              `- saving      when checkpoints are written
                  |- on_demand   the step at which SIGUSR1 has one written
                  `- checkpoint  their files, and the job that they belong to

A rank's state has two parts. The *replicated state* (weights, optimizer state, large tensors) is the same on
every rank, so any survivor can supply it. The *record* (generators, buffers, schedulers and all
else that is small) may differ between ranks, so each sends its own to an agent at every boundary.
"""
