// A kernel that no test launches has never run at all, so the whole suite on the emulator must reach each.
// Only tests that also run on a GPU count, so that compute-sanitizer sees every kernel there.
#include "emulator/emulator.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

class PortableTestsOnly : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    emulator::track_launched_kernels(!std::string_view(test.file()).ends_with("_emulated_test.cc"));
  }
};

class KernelCoverage : public testing::Environment {
  void SetUp() override { testing::UnitTest::GetInstance()->listeners().Append(new PortableTestsOnly); }

  void TearDown() override {
    const testing::UnitTest& suite = *testing::UnitTest::GetInstance();
    if (device().is_cpu() || suite.test_to_run_count() < suite.total_test_count()) return;
    for (const std::string& kernel : emulator::kernels_never_launched())
      ADD_FAILURE() << "no test that runs on a GPU launches " << kernel;
  }
};

[[maybe_unused]] const auto* const kCoverage = testing::AddGlobalTestEnvironment(new KernelCoverage);

}  // namespace
}  // namespace lockstep::test
