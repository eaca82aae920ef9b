"""This package is the control plane. Over TCP, ranks agree on what to do, watch each other, and serve their shards.

- The *coordinator*, on the first rank, hears what each rank is about to do and gives a verdict. Each rank asks it
  through a `ControlClient`, with a *ballot*. *Relays* carry ballots up a tree of the ranks, and verdicts down.
- Ranks are in *lockstep* when all are about to run the same collectives. Only then does any of them start one.
- A *replayed schedule* is one agreement that covers a whole forward or backward pass.
- Out of lockstep, a rank makes a *peer fetch* from each owner's `ShardServer`, and pushes its gradients there.
- A *barrier* is a point that all ranks must reach. If they reach different barriers, all get an error.
- A *meeting* is an agreement among the ranks that split a sequence. It does not involve the coordinator.
- A *write phase* follows a barrier. Shards change only inside a write phase.
- The *training thread* is the thread that takes part in agreements and collectives.
- A rank's *patience* is how long it waits for silent peers before it goes on alone.

A rank serves its peers without its training thread, and never waits for the peer that asks.
"""
