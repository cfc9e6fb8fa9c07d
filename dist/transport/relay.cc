#include <algorithm>

#include <lockstep/dist/transport/relay.h>

namespace lockstep::detail {

void Relay::set_block_size(size_t bytes) {
  block_size_ = bytes;
  blocks_.resize(size_ * bytes);
}

void Relay::shift(int distance, std::span<const char> outgoing, std::span<char> incoming) {
  mesh_.receive((rank_ - distance + size_) % size_, GlooMesh::kRelayed, incoming);
  mesh_.send((rank_ + distance) % size_, GlooMesh::kRelayed, outgoing);
  mesh_.wait(mesh_.ticket());
}

void Relay::deliver() {
  for (int step = 1; step < size_; step *= 2) {
    outgoing_.clear();
    for (int distance = step; distance < size_; ++distance) {
      if ((distance & step) != 0) outgoing_.insert(outgoing_.end(), block(distance), block(distance + 1));
    }
    incoming_.resize(outgoing_.size());
    shift(step, outgoing_, incoming_);
    const char* next = incoming_.data();
    for (int distance = step; distance < size_; ++distance) {
      if ((distance & step) == 0) continue;
      std::copy_n(next, block_size_, block(distance));
      next += block_size_;
    }
  }
}

// Each step doubles the number of blocks that a rank has.
void Relay::spread() {
  for (int step = 1; step < size_; step *= 2) {
    const size_t bytes = std::min(step, size_ - step) * block_size_;
    shift(step, {block(0), bytes}, {block(step), bytes});
  }
}

}  // namespace lockstep::detail
