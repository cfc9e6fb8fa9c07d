// A loader must resume in mid-epoch with the same batches, whatever the number of workers. So its only
// progress is a `DataPosition`: `DataOrder` turns a position into indices, `BatchMaker` turns those into a
// batch, and `Prefetcher` runs the maker ahead on other threads.
//
// Invariant: the position advances only when a batch is handed to the caller. Prefetched batches are no part
// of the state, so whatever changes the order, the device or the position simply drops the prefetcher.
//
// Example: with batches of 4 on one rank, a save after 3 batches holds position 12, even if the workers have
// made 8 more.

#include <array>

#include <lockstep/core/creation.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/data/loader.h>
#include <lockstep/data/loading/loader.h>
#include <lockstep/data/loading/prefetcher.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::detail {
namespace {

constexpr int kMostWorkers = 1024;
constexpr int kMostPrefetched = 1024;
constexpr int64_t kMostEpochs = int64_t{1} << 61;

void check_has_batches(const DataOrder& order) {
  if (order.batches_left({}) > 0) return;
  fail("DataLoader: drop_last leaves no batch: ", order.size, " samples do not fill one of ",
       order.batch_size, order.world_size > 1 ? concat(" on each of ", order.world_size, " ranks") : "",
       "; turn it off, or lower batch_size");
}

void check_ranks_agree(const dist::ProcessGroup& group, const DataOrder& order, DataPosition position) {
  constexpr std::array kNames{"data set size", "batch_size", "shuffle", "drop_last",
                              "seed",          "epoch",      "position"};
  using Settings = std::array<int64_t, kNames.size()>;
  const Settings own{
      order.size,     order.batch_size, order.shuffle, order.drop_last, static_cast<int64_t>(order.seed),
      position.epoch, position.taken};
  const Answers all = group.impl().agree("DataLoader::shard", to_payload(own));
  const auto first = from_payload<Settings>(all.front().payload);
  for (const auto& [rank, count, payload] : all) {
    const auto other = from_payload<Settings>(payload);
    for (size_t k = 0; k < kNames.size(); ++k) {
      if (other[k] == first[k]) continue;
      fail(
          "DataLoader: the ", kNames[k], " is ", first[k], " on rank 0 but ", other[k], " on rank ", rank,
          ", so samples would be repeated or lost; build the same loader on every rank, or turn off sharded");
    }
  }
}

}  // namespace

class LoaderImpl {
 public:
  LoaderImpl(std::shared_ptr<const data::Dataset> dataset, const data::DataLoaderOptions& options)
      : options_(options),
        maker_{.dataset = std::move(dataset), .collate_fn = options.collate_fn, .order = {}} {
    if (maker_.dataset == nullptr) fail("DataLoader: the data set is null");
    if (options.batch_size < 1) fail("DataLoader: batch_size must be at least 1, got ", options.batch_size);
    if (options.num_workers < 0 || options.num_workers > kMostWorkers)
      fail("DataLoader: num_workers must be 0 to ", kMostWorkers, ", got ", options.num_workers);
    if (options.prefetch_factor < 1 || options.prefetch_factor > kMostPrefetched)
      fail("DataLoader: prefetch_factor must be 1 to ", kMostPrefetched, ", got ", options.prefetch_factor);
    maker_.order = {.size = maker_.dataset->size(),
                    .batch_size = options.batch_size,
                    .shuffle = options.shuffle,
                    .drop_last = options.drop_last,
                    .seed = options.seed.value_or(0)};
    if (order().size < 1)
      fail("DataLoader: the data set has ", order().size, " samples; it needs at least 1");
    check_has_batches(order());
  }

  const DataOrder& order() const { return maker_.order; }
  DataPosition position() const { return position_; }
  bool is_sharded() const { return options_.sharded; }
  int64_t batches_taken() const { return batches_taken_; }
  bool on_last_batch() const { return loop_on_last_batch_ && !loop_.expired(); }

  void shard(const dist::ProcessGroup& group) {
    if (!options_.sharded) return;
    if (group.world_size() > 1) check_ranks_agree(group, order(), position_);
    DataOrder sharded = order();
    sharded.rank = group.rank();
    sharded.world_size = group.world_size();
    check_has_batches(sharded);
    prefetcher_.reset();
    maker_.order = sharded;
  }

  void set_device(Device device) {
    prefetcher_.reset();
    maker_.device = device;
  }

  void set_default_seed(uint64_t seed) {
    if (options_.seed || seed == order().seed) return;
    if (order().shuffle && position_.taken > 0) {
      fail(
          "DataLoader: a new seed in mid-epoch would repeat some samples and lose others; prepare the loader "
          "before taking batches from it, or give it a seed of its own");
    }
    prefetcher_.reset();
    maker_.order.seed = seed;
  }

  void seek(DataPosition position) {
    prefetcher_.reset();
    position_ = position;
    loop_on_last_batch_ = false;
  }

  std::shared_ptr<data::Batch> start_loop() {
    auto batch = std::make_shared<data::Batch>();
    loop_ = batch;
    return batch;
  }

  /// Puts the loop's next batch in `batch`, or else ends the epoch and returns false.
  bool continue_loop(const std::shared_ptr<data::Batch>& batch) {
    kernels::refuse_in_capture("DataLoader");
    if (loop_.lock() != batch) {
      fail(
          "DataLoader: another loop or next() has used this loader since this loop's last batch, and they "
          "share one position; make a second loader");
    }
    loop_on_last_batch_ = false;
    if (roll_over()) return false;
    *batch = {};  // so that its memory can serve the next one
    *batch = take(/*endless=*/false);
    loop_on_last_batch_ = order().batches_left(position_) == 0;
    return true;
  }

  data::Batch next() {
    kernels::refuse_in_capture("DataLoader::next");
    loop_.reset();
    roll_over();
    return take(/*endless=*/true);
  }

 private:
  /// Moves to the next epoch if this one has no batch left, and returns whether it did.
  bool roll_over() {
    if (order().batches_left(position_) > 0) return false;
    position_ = {.epoch = position_.epoch + 1};
    return true;
  }

  data::Batch take(bool endless) {
    if (const int64_t size = maker_.dataset->size(); size != order().size)
      fail("DataLoader: the data set's size changed from ", order().size, " to ", size,
           "; make a new loader");
    try {
      data::Batch batch =
          (options_.num_workers == 0 ? maker_.make(position_) : prefetched(endless)).deliver();
      position_ = order().after(position_);
      ++batches_taken_;
      return batch;
    } catch (...) {
      prefetcher_.reset();  // it has moved past the batch that failed
      throw;
    }
  }

  StagedBatch prefetched(bool endless) {
    if (!prefetcher_ || prefetcher_->is_inherited())
      prefetcher_.reset(new Prefetcher(maker_, options_.num_workers));
    if (prefetcher_->pending() == 0) prefetcher_->push(position_);
    // The batch that is due now does not count as one ahead.
    while (prefetcher_->pending() <= options_.num_workers * options_.prefetch_factor) {
      DataPosition at = order().after(prefetcher_->newest());
      if (order().batches_left(at) == 0) {
        // After a loop the workers rest, so that the data set can be changed between epochs.
        if (!endless) break;
        at = {.epoch = at.epoch + 1};
      }
      prefetcher_->push(at);
    }
    return prefetcher_->pop();
  }

  const data::DataLoaderOptions options_;
  BatchMaker maker_;
  DataPosition position_;
  int64_t batches_taken_ = 0;
  std::weak_ptr<data::Batch> loop_;  ///< expires when the loop is left, in whatever way
  bool loop_on_last_batch_ = false;
  /// Its oldest batch, if any, is the next one due.
  std::unique_ptr<Prefetcher, DeleteUnlessInherited> prefetcher_;
};

std::string describe_position(const data::DataLoader& loader) {
  const DataPosition at = loader.impl().position();
  return concat("sample ", at.taken, loader.impl().order().shuffle ? concat(" of epoch ", at.epoch) : "");
}

int64_t batches_taken(const data::DataLoader& loader) { return loader.impl().batches_taken(); }

uint64_t seed_of(const data::DataLoader& loader) { return loader.impl().order().seed; }

bool is_sharded(const data::DataLoader& loader) { return loader.impl().is_sharded(); }
bool is_on_last_batch(const data::DataLoader& loader) { return loader.impl().on_last_batch(); }
void set_default_seed(data::DataLoader& loader, uint64_t seed) { loader.impl().set_default_seed(seed); }

}  // namespace lockstep::detail

namespace lockstep::data {

using detail::fail;

const Tensor& Batch::operator[](size_t k) const {
  if (k >= tensors.size()) fail("Batch: there is no tensor ", k, "; this batch has ", tensors.size());
  return tensors[k];
}

const Batch& DataLoader::Iterator::operator*() const {
  if (batch_ == nullptr) fail("DataLoader: the iterator is at the end of its epoch, and has no batch");
  return *batch_;
}

DataLoader::Iterator& DataLoader::Iterator::operator++() {
  if (batch_ == nullptr) fail("DataLoader: the iterator is at the end of its epoch; start another loop");
  if (!loader_->continue_loop(batch_)) *this = {};
  return *this;
}

DataLoader::DataLoader(std::shared_ptr<const Dataset> dataset, const DataLoaderOptions& options)
    : impl_(std::make_shared<detail::LoaderImpl>(std::move(dataset), options)) {}
DataLoader::DataLoader(DataLoader&&) noexcept = default;
DataLoader& DataLoader::operator=(DataLoader&&) noexcept = default;
DataLoader::~DataLoader() = default;

detail::LoaderImpl& DataLoader::impl() const {
  if (impl_ == nullptr) fail("DataLoader: this loader was moved from");
  return *impl_;
}

void DataLoader::shard(const dist::ProcessGroup& group) { impl().shard(group); }
void DataLoader::to(Device device) { impl().set_device(device); }

DataLoader::Iterator DataLoader::begin() {
  Iterator iterator;
  iterator.batch_ = impl().start_loop();
  iterator.loader_ = impl_;
  return ++iterator;
}

Batch DataLoader::next() { return impl().next(); }
int64_t DataLoader::size() const { return impl().order().batches_left({}); }
int64_t DataLoader::epoch() const { return impl().position().epoch; }

StateDict DataLoader::state_dict() const {
  const detail::DataOrder& order = impl().order();
  return {{"epoch", tensor(epoch())},
          {"position", tensor(impl().position().taken)},
          {"size", tensor(order.size)},
          {"seed", tensor(static_cast<int64_t>(order.seed))},
          {"shuffle", tensor(int64_t{order.shuffle})}};
}

void DataLoader::load_state_dict(const StateDict& state) {
  const char* op = "DataLoader::load_state_dict";
  detail::check_names(op, state, state_dict());
  const auto number = [&](const char* key) {
    const Tensor& value = state.at(key);
    detail::check_shape(op, key, value, {});
    if (value.dtype() != DType::I64) fail(op, ": ", key, " is ", value.dtype(), ", but i64 is needed");
    return value.item<int64_t>();
  };
  const auto check_same = [&](const char* what, auto saved, auto own) {
    if (saved == own) return;
    fail(op, ": the state's ", what, " is ", std::boolalpha, saved, " but this loader's is ", own,
         ", so its position would stand for other samples; build the loader as it was");
  };
  const detail::DataOrder& order = impl().order();
  check_same("data set size", number("size"), order.size);
  check_same("seed", static_cast<uint64_t>(number("seed")), order.seed);
  check_same("shuffle", number("shuffle") != 0, order.shuffle);
  const detail::DataPosition at{number("epoch"), number("position")};
  if (at.epoch < 0 || at.epoch > detail::kMostEpochs || at.taken < 0 || at.taken > order.size)
    fail(op, ": there is no position ", at.taken, " in epoch ", at.epoch, " of ", order.size, " samples");
  impl().seek(at);
}

}  // namespace lockstep::data
