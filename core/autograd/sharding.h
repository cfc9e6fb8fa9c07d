#pragma once

// With `shard_optimizer`, each element of a parameter has one rank that owns it. Only that rank gets the sum
// of its gradients, keeps its optimizer state and updates it; then the ranks hand each other the new weights.
// `dist/` decides who owns what and `optim/` lies below it, so what they share is declared here.
//
// Example: a bucket gives each rank 65,536 elements, and a parameter of 100,000 starts at its element 49,152.
// Then rank 0 owns the parameter's first 16,384 elements, rank 1 the next 65,536, and rank 2 the last 18,080.

#include <algorithm>
#include <memory>
#include <span>

#include <lockstep/core/autograd/answer.h>
#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// Where tensors or their pieces lie side by side in one array, each starts at a multiple of this many
/// elements: a cache line, and whole vector accesses on a GPU.
constexpr int64_t kPieceAlignment = 16;

/// Neighbouring elements of a contiguous tensor.
struct Piece {
  int64_t begin = 0;
  int64_t size = 0;
};

/// Who owns a tensor's elements: it starts at `offset` in an array of which each rank owns `per_rank`
/// elements. By default nobody does, and each rank has the whole.
struct Sharding {
  int64_t offset = 0;
  int64_t per_rank = 0;

  /// For a tensor of any size.
  static Sharding whole_on(int rank) {
    constexpr int64_t kMoreThanAny = int64_t{1} << 44;
    return {rank * kMoreThanAny, kMoreThanAny};
  }

  bool is_sharded() const { return per_rank != 0; }
  int owner_of(int64_t element) const { return static_cast<int>((offset + element) / per_rank); }
  Piece piece_of(int rank, int64_t numel) const {
    if (!is_sharded()) return {0, numel};
    const auto start = [&](int64_t owner) {
      return std::clamp<int64_t>(owner * per_rank - offset, 0, numel);
    };
    return {start(rank), start(rank + 1) - start(rank)};
  }

  friend bool operator==(const Sharding&, const Sharding&) = default;
};

/// The ranks that tensors are sharded over. `Group` (dist/transport/group.h) implements and describes it.
class ShardGroup : public std::enable_shared_from_this<ShardGroup> {
 public:
  virtual ~ShardGroup() = default;

  virtual int rank() const = 0;
  virtual int world_size() const = 0;
  virtual Answers agree(const std::string& action, const std::string& payload) = 0;
  virtual void run_on_all(const std::string& action, const std::function<void()>& work) = 0;
  virtual void start_all_gather(const Tensor& out, const Tensor& in) = 0;
  virtual void start_broadcast(const Tensor& tensor, int src) = 0;
  virtual void start_max(const Tensor& tensor) = 0;
  virtual void join() = 0;
  virtual std::vector<std::span<char>> shared_blocks() const = 0;
  virtual void pass_shared_blocks(int64_t bytes) = 0;
  virtual void abandon(const std::string& why) noexcept = 0;
};

/// Runs `work`, in whose transfers the other ranks are going to wait for this one. So if it throws, the group
/// breaks with that cause. `group` may be null.
template <class Work>
void finish_or_abandon(ShardGroup* group, const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (group != nullptr) group->abandon(error.what());
    throw;
  }
}

/// Of a parameter. Its `DataParallel` sets all but the last field.
struct LeafShard {
  ShardGroup* group = nullptr;  ///< null unless it has `shard_optimizer`
  Sharding sharding = {};       ///< set while the parameter is in a bucket
  size_t bucket = 0;            ///< tells that bucket from the group's others
  /// How many of its optimizers cannot work on a piece. With any, one rank owns all of it.
  int whole_tensor_rules = 0;

  /// Whether it is sharded, and one rank must own all of it.
  bool is_uncut() const { return group != nullptr && whole_tensor_rules > 0; }
};

}  // namespace lockstep::detail
