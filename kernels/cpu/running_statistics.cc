#include <lockstep/kernels/calls/running_statistics.h>
#include <lockstep/kernels/cpu/single_thread.h>

namespace lockstep::kernels {

void UpdateRunningStatistics::on_cpu() const { run(cpu::SingleThread()); }

}  // namespace lockstep::kernels
