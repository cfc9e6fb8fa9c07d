#include <cstring>

#include <lockstep/dist/replicas/report.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

constexpr size_t kHeaderBytes = sizeof(Report::Facts);

Report decode(const std::string& payload, size_t rank) {
  Report report;
  if (payload.size() >= kHeaderBytes) std::memcpy(&report.facts, payload.data(), kHeaderBytes);
  if (payload.size() < kHeaderBytes || payload.size() - kHeaderBytes < report.facts.tensors)
    fail("DataParallel: the report of rank ", rank, " cannot be read; run the same program on all ranks");
  const char* flags = payload.data() + kHeaderBytes;
  report.flags.assign(flags, flags + report.facts.tensors);
  report.uncovered = payload.substr(kHeaderBytes + report.facts.tensors);
  return report;
}

}  // namespace

std::vector<Report> gather_reports(Group& group, const std::string& action, Report own) {
  own.facts.tensors = own.flags.size();
  std::string payload(reinterpret_cast<const char*>(&own.facts), kHeaderBytes);
  payload.append(own.flags.begin(), own.flags.end()).append(own.uncovered);
  std::vector<Report> reports;
  for (const std::string& received : group.agree(action, payload))
    reports.push_back(decode(received, reports.size()));
  return reports;
}

}  // namespace lockstep::detail
