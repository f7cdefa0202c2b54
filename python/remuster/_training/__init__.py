"""The training API: state that outlives a fault, and a loop that is entered again.

    api                   the public names
    |- sampler            `Sampler`
    |- parallel           `ddp`
    `- state              `State` and `recoverable`
       |- batches         `state.batches`
       |- holdings        what a process keeps from one generation to the next
       |- parts           the registered objects, each split into replicated state and record
       `- session         forms the group, restores, runs `train`, and parks on a fault
          |- link         orders from the agent, and reports to it
          |- group        the process group, and how to abort it
          |- restoring    brings every rank to one step boundary, from a peer, a snapshot or a checkpoint
          |  |- sources       one interface to each of those
          |  |- agreement     chooses that boundary
          |  `- transfer      copies state from one rank to others
          |- loop         what happens at each step boundary
          |  |- boundaries    the boundaries that this rank can go back to
          |  |- updates       whether a step that called no optimizer has changed the weights
          |  |- lookahead     the batches that the script has fetched ahead; `priming` finds misuse
          |  |- departure     the state of a loop that the script has left early
          |  `- pitfalls      what a recovery could not repeat; `loader_watch` finds a plain `DataLoader`
          `- saving       when checkpoints are written
             |- on_demand     the step at which SIGUSR1 has one written
             `- checkpoint    their files, and the job that they belong to

These modules are shared by the ones above:

    records      a rank's record, and the keepers that hold it outside the rank's process
    store        a client of the c10d store, and collectives that run through it
    position     where the script stands among its loops
    progress     steps and heartbeats, for the agent
    loaders      the position in a `DataLoader`, for `batches` and the frameworks
    buckets      the order in which DDP sums gradients
    generators   the global random number generators
    weights      whether the weights have changed, and whether they are finite
    packing      pickles and checksums of tensors
    errors       the exceptions

A rank's state has two parts. The *replicated state* (weights, optimizer state, large tensors) is the same on
every rank, so any survivor can supply it. The *record* (generators, buffers, schedulers and all else that is
small) may differ between ranks, so each sends its own to an agent at every boundary.
"""
