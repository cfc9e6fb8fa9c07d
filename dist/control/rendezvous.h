#pragma once

// At the start each process knows only its rank and the address of rank 0. The rendezvous turns that into a
// TCP link between each rank and its peers (topology.h):
//
// 1. Each rank sends rank 0 a `Hello`, with the job's token and a port on which it listens, and hangs up. So
//    rank 0 needs no descriptor for each rank.
// 2. Once all have come, rank 0 calls each on that port, with the `Addresses` of its peers, or with the
//    `Failure` that ends the job. If the rank is one of its own peers, it keeps the connection.
// 3. Each rank connects to its lower peers: of 4 ranks, 2 calls 1, and 3 calls 1 and 2.
// 4. All meet in a first agreement.
//
// A connection without the token never takes a rank's place, and every wait has a deadline.

#include <lockstep/dist/control/channel.h>

namespace lockstep::detail {

/// Collective: attaches a link to each peer, and returns this rank's address as the others reach it. Nothing
/// listens once this returns.
std::string connect_ranks(Channel& channel);

}  // namespace lockstep::detail
