#pragma once

// At the start each process knows only its rank and the address of rank 0. The rendezvous turns that into a
// TCP link between every two ranks:
//
// 1. Each rank connects to rank 0 and sends `Hello`, with the job's token and a port on which it listens.
// 2. Once all have come, rank 0 sends each the `Addresses` of all.
// 3. Each rank connects to the ranks between 0 and itself: of 4 ranks, 2 calls 1, and 3 calls 1 and 2.
//
// A connection without the token never takes a rank's place, and every wait has a deadline.

#include <lockstep/dist/control/channel.h>

namespace lockstep::detail {

/// Collective: attaches a link to every other rank. Nothing listens once this returns.
void connect_ranks(Channel& channel);

}  // namespace lockstep::detail
