#pragma once

// Which ranks are connected. A rank's *peers* are those at a distance of 1, 2, 4 and so on, in both
// directions round the ring of ranks. That is 15 of 256 ranks, or 19 of 1,024. It leaves a short path between
// any two, and many others if some ranks fail. The control channel and Gloo both connect only peers.
//
// Agreements use a binomial tree among those links, in which each subtree is a range of ranks. Of 8 ranks:
//
//   0 -+- 1
//      +- 2 --- 3
//      +- 4 -+- 5
//            +- 6 --- 7

#include <set>
#include <vector>

namespace lockstep::detail {

/// In a job this small every rank is a peer of every other, so that no data has to be relayed.
constexpr int kMostFullyConnected = 8;

/// In ascending order.
inline std::vector<int> peers_of(int rank, int world_size) {
  std::set<int> peers;
  for (int distance = 1; distance < world_size; distance += world_size <= kMostFullyConnected ? 1 : distance)
    peers.insert({(rank + distance) % world_size, (rank - distance + world_size) % world_size});
  return {peers.begin(), peers.end()};
}

/// Rank 0 has none.
inline int parent_of(int rank) { return rank & (rank - 1); }

/// In ascending order, which is also that of their subtrees' sizes.
inline std::vector<int> children_of(int rank, int world_size) {
  std::vector<int> children;
  for (int distance = 1; (rank & distance) == 0 && rank + distance < world_size; distance *= 2)
    children.push_back(rank + distance);
  return children;
}

}  // namespace lockstep::detail
