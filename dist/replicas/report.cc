// Reports are merged in pairs on their way up the tree of ranks, so a message holds one report however many
// ranks it speaks for. A merged report no longer tells which rank said what. So if two conflict, all ranks
// send theirs again unmerged, and each compares them in rank order to word the error.

#include <algorithm>
#include <array>
#include <cstring>

#include <lockstep/dist/replicas/loss_scales.h>
#include <lockstep/dist/replicas/report.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

using NameOf = std::function<std::string(size_t tensor)>;

constexpr size_t kHeaderBytes = sizeof(Report::Facts);

template <class... Parts>
[[noreturn]] void mismatch(const Parts&... parts) {
  throw dist::MismatchError(concat(parts...));
}

std::string encode(const Report& report) {
  std::string payload(reinterpret_cast<const char*>(&report.facts), kHeaderBytes);
  payload.append(reinterpret_cast<const char*>(report.flags.data()), std::span(report.flags).size_bytes());
  return payload + report.uncovered;
}

Report decode(const std::string& payload) {
  Report report;
  if (payload.size() >= kHeaderBytes) std::memcpy(&report.facts, payload.data(), kHeaderBytes);
  if (payload.size() < kHeaderBytes ||
      (payload.size() - kHeaderBytes) / sizeof(Report::Flags) < report.facts.tensors)
    fail("DataParallel: another rank's report cannot be read; run the same program on all ranks");
  report.flags.resize(report.facts.tensors);
  const size_t flag_bytes = std::span(report.flags).size_bytes();
  std::copy_n(payload.data() + kHeaderBytes, flag_bytes, reinterpret_cast<char*>(report.flags.data()));
  report.uncovered = payload.substr(kHeaderBytes + flag_bytes);
  return report;
}

/// Adds the flags of `rank` for one tensor to `all`, which has those of the ranks before it.
void merge_flags(const char* op, Report::Flags& all, Report::Flags flags, int rank, size_t tensor,
                 const NameOf& name_of) {
  const Report::Flags differences = flags ^ all;
  const auto with = [&](Report::Flags flag) { return (flags & flag) != 0 ? rank : 0; };
  const auto without = [&](Report::Flags flag) { return rank - with(flag); };
  if ((differences & Report::kFrozen) != 0) {
    mismatch(op, ": ", name_of(tensor), " is frozen on rank ", with(Report::kFrozen),
             " and trainable on rank ", without(Report::kFrozen), "; freeze and unfreeze on all ranks");
  }
  if ((differences & Report::kUncut) != 0) {
    mismatch(op, ": ", name_of(tensor), " has an optimizer that needs whole tensors on rank ",
             with(Report::kUncut), " but not on rank ", without(Report::kUncut),
             "; with shard_optimizer, make and destroy optimizers on all ranks");
  }
  if ((differences & Report::kWanted) != 0) {
    mismatch(op, ": it includes ", name_of(tensor), " on rank ", with(Report::kWanted), " but not on rank ",
             without(Report::kWanted), "; pass the same parameters on all ranks");
  }
  if ((differences & Report::kPartial) != 0 && (flags & Report::kWanted) == 0) {
    all |= Report::kLostPieces;  // an error only once a call uses it
  } else if ((differences & Report::kPartial) != 0) {
    mismatch(op, ": the reduced gradient of ", name_of(tensor), " was cleared or replaced on rank ",
             without(Report::kPartial), " but not on rank ", with(Report::kPartial),
             ", and with shard_optimizer each has only its share of it; do the same on all ranks");
  }
  if ((flags & Report::kSpoiled) != 0 && (flags & Report::kLostPieces) != 0) {
    mismatch(
        op, ": rank ", rank, " has only its share of the gradient of ", name_of(tensor),
        ", and the other shares ",
        "went with their DataParallel or were cleared; call zero_grad() on all ranks and compute it again");
  }
  if ((flags & Report::kSpoiled) != 0) {
    mismatch(op, ": the gradient of ", name_of(tensor),
             " comes from a backward that failed part of the way on rank ", rank,
             "; call zero_grad() and compute it again");
  }
  // A sum that some rank has dropped since has to be formed again.
  all |= flags | ((differences & (Report::kPlain | Report::kWeighted)) != 0 ? Report::kUnsent : 0);
  if ((all & Report::kPlain) != 0 && (all & Report::kWeighted) != 0) {
    mismatch(op, ": the gradient of ", name_of(tensor), " comes from a backward ",
             (flags & Report::kWeighted) != 0 ? "with" : "without", " a weight on rank ", rank,
             ", unlike on a lower rank; give a weight on all ranks, or on none");
  }
}

/// Adds the report of `rank` to `all`, which has those of the ranks before it, or throws why they do not fit.
void merge_into(const char* op, Report& all, const Report& report, int rank, const NameOf& name_of) {
  if (report.flags.size() != all.flags.size()) {
    mismatch(op, ": DataParallel covers ", all.flags.size(), " tensors on rank 0 and ", report.flags.size(),
             " on rank ", rank, "; make and end it on all ranks together");
  }
  for (size_t i = 0; i < all.flags.size(); ++i)
    merge_flags(op, all.flags[i], report.flags[i], rank, i, name_of);
  if (report.facts.layout != all.facts.layout) {
    mismatch(op, ": the models' shapes, dtypes or devices differ between rank 0 and rank ", rank,
             "; call to() on all ranks");
  }
  if (!report.uncovered.empty()) {
    fail(op, ": ", report.uncovered, " has a gradient on rank ", rank,
         ", but nothing keeps it equal across ranks; prepare its model or give it a DataParallel, or "
         "declare it with dist::mark_local");
  }
  all.facts.has_local_gradient |= report.facts.has_local_gradient;
  SharedScales::merge(op, all.facts.scales, report.facts.scales, rank);
}

/// Nothing if the two conflict, or if either shows a fault of its own.
std::optional<std::string> merge_payloads(const std::string& lower, const std::string& higher) {
  try {
    const std::array reports{decode(lower), decode(higher)};
    Report all = reports.front();
    // Merging `lower` into itself checks it for faults of its own.
    for (const Report& report : reports) {
      if (report.facts.bytes != all.facts.bytes) return {};
      merge_into("", all, report, 0, [](size_t /*tensor*/) { return ""; });
    }
    return encode(all);
  } catch (const Error&) {
    return {};
  }
}

/// NCCL pairs the ranks' transfers by their order. If a rank has left one out, as after an exception that it
/// caught, its next would be summed with the others' earlier one. Unequal counts of bytes reveal that.
void check_same_traffic(Group& group, const Answers& answers) {
  const auto bytes_of = [](const Answer& answer) { return decode(answer.payload).facts.bytes; };
  const auto [least, most] = std::ranges::minmax_element(answers, {}, bytes_of);
  if (bytes_of(*least) == bytes_of(*most)) return;
  group.abandon("it carried on after an exception, without a transfer that the others started", least->rank);
  group.check();
}

}  // namespace

Report merge_reports(Group& group, const char* op, const std::string& action, Report own,
                     const NameOf& name_of) {
  own.facts.tensors = own.flags.size();
  const std::string payload = encode(own);
  Answers answers = group.agree(action, payload, merge_payloads);
  if (answers.size() > 1) {
    answers = group.agree(action, payload);
    check_same_traffic(group, answers);
  }
  // Even one report is checked, since all ranks may have the same fault.
  Report all = decode(answers.front().payload);
  for (const Answer& answer : answers) merge_into(op, all, decode(answer.payload), answer.rank, name_of);
  return all;
}

}  // namespace lockstep::detail
